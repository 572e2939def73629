# Stage I for the small model. Table 20 gives the 7B's values only; the 2B Qwen2-VL holds Qwen2-1.5B.
version: 1
base: stage1_7b.yaml
output: runs/stage1_1.5b
model:
  llm: Qwen/Qwen2-VL-2B-Instruct
