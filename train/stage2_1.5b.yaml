# Stage II for the small model, with the 7B's values.
version: 1
base: stage2_7b.yaml
output: runs/stage2_1.5b
model:
  name: runs/stage1_1.5b
