# The paper's TempGCap (Appendix B), for one node of GPUs. docs/guides/tempgcap.md says where it differs.
# Put the data sets under data/, or change the paths. It has not been run at this size.
# data/tarsier2_recap is the data set omni-research/Tarsier2-Recap-585K, with each folder's videos unpacked in place.
version: 1
output: data/tempgcap  # Stage II reads its samples.jsonl.
cache: runs/tempgcap/paper/cache
workers: 8  # One for each GPU.
threads: 4
batch_size: 8

models:
  captioner: omni-research/Tarsier-7b
  judge: Qwen/Qwen2-7B-Instruct
  # The paper says "a BERT model". This is one whose cosines can be under 0.5, which bert-base-uncased's hardly are.
  text_encoder: sentence-transformers/all-MiniLM-L6-v2
  # The paper's ViT for Sub2. It also stands in for Sub3's UMT, which transformers does not load.
  visual_encoder: google/vit-base-patch16-224
  dtype: bfloat16

leakage:
  excluded_sources: [Charades, Charades-Ego, Ego4D, TGIF]
  benchmarks:
    charades_sta: data/charades_sta
    cgbench: data/cgbench
    nextgqa: data/nextgqa
    rextime: data/rextime
    qvhighlights: data/qvhighlights
    activitynet_qa: data/activitynet_qa
    msvd_qa: data/msvd_qa
  id_lists: [data/kinetics700/validate.csv, data/kinetics700/test.csv]

sub1:
  max_static_score: 3
  sources:
    - name: DiDeMo
      domain: Open domain
      format: didemo
      annotations: data/didemo
      videos: data/didemo/videos
    - name: ActivityNet Captions
      domain: Human activities and events
      format: activitynet_captions
      annotations: data/activitynet_captions
      videos: data/activitynet/videos
    - name: HACS
      domain: Human activities
      format: hacs
      annotations: data/hacs
      videos: data/hacs/videos

sub2:  # Here `videos` are the untrimmed ones, named by their YouTube ids.
  min_video_s: 5
  min_similarity: 0.9
  max_shift_s: 1.5
  sources:
    - name: VATEX
      domain: Multilingual and crowd scenes
      format: tarsier
      annotations: data/tarsier2_recap/VATEX
      videos: data/vatex/untrimmed
    - name: ActivityNet
      domain: Human activities
      format: tarsier
      annotations: data/tarsier2_recap/ActivityNet
      videos: data/activitynet/videos
    - name: Kinetics-700
      domain: Human actions
      format: tarsier
      annotations: data/tarsier2_recap/Kinetics-700
      videos: data/kinetics700/untrimmed

sub3:
  min_distractors: 2
  max_distractors: 4
  max_text_similarity: 0.5
  max_visual_similarity: 0.4
  frames: 8
  sources:
    - name: Oops
      domain: Accidents and unexpected events
      format: tarsier
      annotations: data/tarsier2_recap/Oops
      videos: &clips data/tarsier2_recap
    - name: SomethingSomethingV2
      domain: Object-centric human actions
      format: tarsier
      annotations: data/tarsier2_recap/SSV2
      videos: *clips
    - name: TREC-VTT
      domain: Web video
      format: tarsier
      annotations: data/tarsier2_recap/TREC-VTT
      videos: *clips
    - name: LSMDC
      domain: Films
      format: tarsier
      annotations:
        - data/tarsier2_recap/LSMDC_part-1
        - data/tarsier2_recap/LSMDC_part-2
        - data/tarsier2_recap/LSMDC_part-3
        - data/tarsier2_recap/LSMDC_part-4
      videos: *clips
    - name: WebVid
      domain: Open domain
      format: tarsier
      annotations:
        - data/tarsier2_recap/WebVid-10M_part-1
        - data/tarsier2_recap/WebVid-10M_part-2
        - data/tarsier2_recap/WebVid-10M_part-3
      videos: *clips
