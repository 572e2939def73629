"""decord as the decoder, for the files on which it gives the frames that PyAV does."""



from ._video import Video


class DecordVideo(Video):
    """The index still comes from PyAV."""
