{# Lays out some columns of a quantized weight's array as `plan/ir/repacking.py` says. A thread writes 16 bits. #}
extern "C" __global__ void kernel(unsigned short* to, const unsigned char* from, int columns, int column_bytes,
                                  int all_columns, int steps, int piece_units, int bits, int span) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x,
            unit = thread % piece_units,
            column = thread / piece_units % columns,
            step = thread / piece_units / columns;
  if (step >= steps) return;
  unsigned result = 0;
  for (int shift = 0; shift < 16; shift += bits) {
    const int field = (16 * unit + shift) / bits;
    int depth = field * span;  // within the step
    if (span == 1 && bits == 4) depth = field / 8 % 4 * 32 + field % 4 * 8 + field / 32 * 2 + field / 4 % 2;
    if (span == 1 && bits == 8)
      depth = field / 64 * 64 + field / 4 % 4 * 16 + field / 2 % 2 * 8 + field / 16 % 4 * 2 + field % 2;
    const long long bit = (128ll * step + depth) / span * bits;
    if (depth >= 128 || bit / 8 >= column_bytes) continue;
    const unsigned char* const at = from + (long long)column * column_bytes + bit / 8;
    result |= (bits == 16 ? at[0] | at[1] << 8 : at[0] >> bit % 8 & (1 << bits) - 1) << shift;
  }
  to[((long long)step * all_columns + column) * piece_units + unit] = result;
}
