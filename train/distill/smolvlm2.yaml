# The weights that ship for both SmolVLM2s. divid/model/weights/CREDITS.md says where the footage comes from.
# divid distill OUT --recipe smolvlm2 --vlm ID --videos FOLDER --pictures FOLDER
base: default.yaml
model:
  filler_frames: 0  # Without them a step costs less. The weights serve with any number.
data:
  takes: 20
  train:
    - cartoon-meadow.mp4
    - city-crossing.mp4
    - cyclists-selfie.mp4
    - four-places.mp4
    - kitchen-cutting-boards.mp4
    - kitchen-making-wraps.mp4
    - kitchen-mixing.mp4
    - old-film-office.mp4
    - produce-conveyor.mp4
    - scifi-film-scene.mp4
    - sign-language.mp4
    - sports-hall.mp4
    - warehouse-worker.mp4
  held_out:
    - cockatoo.mp4
    - man-at-desk.mp4
    - man-kneels-on-rug.mp4
    - park-acrobatics.mp4
