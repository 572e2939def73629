"""Opening, converting and saving models. Each kind of VLM that converts is one file in `backbones`."""
