from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from divid.lgmr.extraction import TextExtractor, VideoExtractor
from divid.storage.disk_cache import DiskCache, digest
from divid.storage.files import content_hash
from divid.video import Clip
from tests.lgmr.small import VOCABULARY, colour_frames, save_text_encoder, save_video_encoder

CPU = torch.device("cpu")
CLIP = Clip(colour_frames(("red", 2), ("green", 2), ("blue", 4)), np.arange(8.0), 8.0)


@pytest.mark.parametrize("kind", ["siglip", "clip", "vit"])
def test_a_step_is_the_encoders_output_for_the_frame_in_its_middle(tmp_path, kind):
    model = save_video_encoder(tmp_path, kind)
    pixels = (CLIP.frames[[2, 4, 6]] / 255 - [0.4, 0.5, 0.6]) / [0.3, 0.2, 0.1]
    pixels = torch.from_numpy(pixels).float().permute(0, 3, 1, 2)
    expected = model(pixels).last_hidden_state[:, 0] if kind == "vit" else model.vision_model(pixels).pooler_output
    torch.testing.assert_close(VideoExtractor(str(tmp_path), CPU).encode(CLIP, "clip", 1.5, 7.5, 0.5, 16), expected)


def test_features_are_cached_by_content_rate_and_weights(tmp_path):
    def encode(content="clip", rate=1):
        encoder = VideoExtractor(str(tmp_path), CPU)
        return encoder.encode(CLIP, content, 0, 8, rate, None), "network" in vars(encoder.encoder)

    save_video_encoder(tmp_path)
    (first, ran), (second, ran_again) = encode(), encode()
    assert (ran, ran_again, torch.equal(first, second)) == (True, False, True)
    assert encode(content="other")[1] and encode(rate=2)[1]
    save_video_encoder(tmp_path, "clip")
    assert not torch.equal(encode()[0], first)


def test_a_paragraph_longer_than_the_encoder_reads_loses_no_token(tmp_path):
    model = save_text_encoder(tmp_path)
    text = TextExtractor(str(tmp_path), CPU).encode("all is reddish. " * 2 + "blue green", 16, "it")
    assert text.words == (("all", 1), ("is", 1), ("reddish", 2), (".", 1)) * 2 + (("blue", 1), ("green", 1))
    pieces = ["[CLS] all is red ##dish . all [SEP]", "[CLS] is red ##dish . blue green [SEP]"]
    ids = torch.tensor([[VOCABULARY.index(token) for token in piece.split()] for piece in pieces])
    torch.testing.assert_close(text.features, model(ids).last_hidden_state[:, 1:-1].flatten(0, 1))


def test_bad_input_to_an_encoder_is_refused(tmp_path):
    save_text_encoder(tmp_path / "text")
    save_video_encoder(tmp_path / "video")
    text, video = str(tmp_path / "text"), str(tmp_path / "video")
    for call, message in [
        (lambda: VideoExtractor(text, CPU), "not an image encoder"),
        (lambda: TextExtractor(video, CPU), "not a plain text encoder"),
        (lambda: TextExtractor(text, CPU).encode(" \n", 16, "it"), "it: the paragraph is empty"),
        (lambda: TextExtractor(text, CPU).encode("red " * 5000, 16, "it"), "it: has 5,000 tokens"),
        (lambda: VideoExtractor(video, CPU).encode(CLIP, "clip", 0, 8, 1e5, 16), "make 800,000 steps"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_features_that_the_first_release_cached_are_found(tmp_path):
    save_video_encoder(tmp_path / "model")
    identity = digest(*map(content_hash, sorted((tmp_path / "model").iterdir())))
    stored = torch.ones(8, 16)
    DiskCache(tmp_path / "cache").put(digest(1, identity, "clip", 0, 8, 8), partial(save_file, {"features": stored}))
    encoder = VideoExtractor(str(tmp_path / "model"), CPU, tmp_path / "cache")
    assert torch.equal(encoder.encode(CLIP, "clip", 0, 8, 1, 16), stored)
