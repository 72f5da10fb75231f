#!/usr/bin/env bash
# Installs this checkout into the `python` on the PATH, and checks the result: install.sh cuda|cpu
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)

case "${1:-}" in
  cuda) kept=(torch transformer_engine flash_attn) ;;
  cpu) kept=(torch) ;;
  *) echo "Usage: $0 cuda|cpu" >&2 && exit 2 ;;
esac

versions() {
  python - "${kept[@]}" <<'PYTHON'
import sys
from importlib import metadata

try:
    print("\n".join(f"{name} {metadata.version(name)}" for name in sys.argv[1:]))
except metadata.PackageNotFoundError as error:
    sys.exit(f"The base image lacks {error.name}. Choose a base that has {', '.join(sys.argv[1:])}.")
PYTHON
}

if [ -n "${TORCH_INDEX:-}" ]; then
  python -m pip install --no-cache-dir --index-url "$TORCH_INDEX" "torch==2.11.*"
fi
before=$(versions)
python -m pip install --no-cache-dir "$source"
if [ "$(versions)" != "$before" ]; then
  printf 'pip replaced compiled packages that belong together. Choose a newer base.\nBefore:\n%s\nNow:\n%s\n' \
    "$before" "$(versions)" >&2
  exit 1
fi
echo "$before"

# A build has no GPU driver, which Transformer Engine needs to import. So only the CPU image can train here.
cd "$(mktemp -d)"
pretrain-engine --help >/dev/null
if [ "$1" = cpu ]; then
  pretrain-engine train tokenizer_type=NullTokenizer vocab_size=128 num_layers=1 hidden_size=32 ffn_hidden_size=64 \
    num_attention_heads=2 num_query_groups=1 seq_length=16 max_position_embeddings=16 micro_batch_size=1 \
    global_batch_size=1 train_iters=2 mock_data=True save=checkpoints
fi
rm -r "$PWD"
