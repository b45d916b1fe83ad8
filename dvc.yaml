# nudgeflow generates its stages, metrics and plots here from params.yaml. It keeps any others that you add.
metrics:
- dvc-metrics/scores.json
plots:
- dvc-metrics/sft.csv:
    x: step
    y: loss
- dvc-metrics/rl-on-policy.csv:
    x: step
    y: reward
stages:
  ingest:
    cmd: nudgeflow stage ingest --dvc
    deps:
    - data
    params:
    - params.yaml:
    outs:
    - .nudgeflow/receipts/ingest.json:
        cache: false
        persist: true
  validate:
    cmd: nudgeflow stage validate --dvc
    deps:
    - .nudgeflow/receipts/ingest.json
    params:
    - params.yaml:
    outs:
    - .nudgeflow/receipts/validate.json:
        cache: false
        persist: true
  prepare:
    cmd: nudgeflow stage prepare --dvc
    deps:
    - .nudgeflow/receipts/ingest.json
    - .nudgeflow/receipts/validate.json
    params:
    - params.yaml:
    outs:
    - .nudgeflow/receipts/prepare.json:
        cache: false
        persist: true
  start:
    cmd: nudgeflow stage start --dvc
    deps:
    - .nudgeflow/receipts/prepare.json
    params:
    - params.yaml:
    outs:
    - .nudgeflow/receipts/start.json:
        cache: false
        persist: true
  sft:
    cmd: nudgeflow stage sft --dvc
    deps:
    - .nudgeflow/receipts/prepare.json
    - .nudgeflow/receipts/start.json
    params:
    - params.yaml:
    outs:
    - .nudgeflow/receipts/sft.json:
        cache: false
        persist: true
  rl-on-policy:
    cmd: nudgeflow stage rl-on-policy --dvc
    deps:
    - .nudgeflow/receipts/prepare.json
    - .nudgeflow/receipts/start.json
    - .nudgeflow/receipts/sft.json
    params:
    - params.yaml:
    outs:
    - .nudgeflow/receipts/rl-on-policy.json:
        cache: false
        persist: true
  export:
    cmd: nudgeflow stage export --dvc
    deps:
    - .nudgeflow/receipts/prepare.json
    - .nudgeflow/receipts/sft.json
    - .nudgeflow/receipts/rl-on-policy.json
    params:
    - params.yaml:
    outs:
    - .nudgeflow/receipts/export.json:
        cache: false
        persist: true
  evaluate:
    cmd: nudgeflow stage evaluate --dvc
    deps:
    - .nudgeflow/receipts/prepare.json
    - .nudgeflow/receipts/start.json
    - .nudgeflow/receipts/sft.json
    - .nudgeflow/receipts/rl-on-policy.json
    - .nudgeflow/receipts/export.json
    params:
    - params.yaml:
    outs:
    - .nudgeflow/receipts/evaluate.json:
        cache: false
        persist: true
  gate:
    cmd: nudgeflow stage gate --dvc
    deps:
    - .nudgeflow/receipts/prepare.json
    - .nudgeflow/receipts/start.json
    - .nudgeflow/receipts/export.json
    - .nudgeflow/receipts/evaluate.json
    params:
    - params.yaml:
    outs:
    - .nudgeflow/receipts/gate.json:
        cache: false
        persist: true
  register:
    cmd: nudgeflow stage register --dvc
    deps:
    - .nudgeflow/receipts/validate.json
    - .nudgeflow/receipts/prepare.json
    - .nudgeflow/receipts/rl-on-policy.json
    - .nudgeflow/receipts/evaluate.json
    - .nudgeflow/receipts/export.json
    - .nudgeflow/receipts/gate.json
    params:
    - params.yaml:
    outs:
    - .nudgeflow/receipts/register.json:
        cache: false
        persist: true
