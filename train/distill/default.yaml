# divid distill OUT --vlm ID --videos FOLDER
# A lesson is one clip with about ten questions, so this makes 120 of them. More takes help, if you have more footage.
vlm: HuggingFaceTB/SmolVLM2-500M-Video-Instruct
data:
  takes: 60
  variants: 2
train:
  epochs: 2
  learning_rate: 1.0e-3
