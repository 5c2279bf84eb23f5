// Up to 128 rows x[M, K] times a repacked weight[n, K] on tensor cores (compute capability 8.0 and up), with float32
// sums, and with an RMS norm of x when there is a gain. A block owns TILE_COLUMNS of each part for ROWS rows. Its teams
// of warps take turns at the steps of K, each with a ring of its own, whose weights start to load before the previous
// kernel has ended. A warp multiplies TILES times 16 columns. At the end the teams' sums are added in a fixed order.
{% from "cuda/tensor_cores.cu" import tensor_cores %}
{% from "cuda/hopper.cu" import hopper %}
{% from "cuda/quantized.cu" import slabs, slab_fetch %}
  using T = {{ x_type }};
  constexpr int PARTS = {{ num_parts }},
                PART_OFFSETS[PARTS] = { {{ part_offsets | join(", ") }} },
                COLUMNS = {{ columns }},
                K = {{ form.k }},
                STEPS = {{ form.steps }};
  constexpr int ROWS = {{ tiling.rows }},
                ROW_TILES = (ROWS + 7) / 8,
                ROW_BLOCKS = {{ row_blocks }},
                TILES = {{ tiling.tiles }},
                TEAMS = {{ tiling.teams }},
                TEAM_WARPS = {{ tiling.team_warps }},
                STAGES = {{ tiling.stages }},
                TILE_COLUMNS = 16 * TILES * TEAM_WARPS / PARTS;
{{ tensor_cores(x_type) }}
{{ hopper() }}
{{ slabs(x_type, form) }}
  // A stage is a slab and its step of x. A norm's result lies whole after the rings instead.
  constexpr int X_PITCH = {{ x_pitch }},  // in bytes, padded against bank conflicts
                STAGE = {{ stage_bytes }};
  extern __shared__ __align__(16) unsigned char tiles[];
  const int team = __shfl_sync(~0u, warp / TEAM_WARPS, 0),
            member = thread % (32 * TEAM_WARPS),
            turns = (STEPS + TEAMS - 1 - team) / TEAMS,
            left = group / ROW_BLOCKS * TILE_COLUMNS,
            top = group % ROW_BLOCKS * ROWS,
            rows = min(M - top, ROWS);
  if (top > 0 && rows <= 0) return;
  const u32 first_byte = __cvta_generic_to_shared(tiles);
  auto stage_of = [&](int turn) { return (turn % STAGES * TEAMS + team) * STAGE; };
  auto sync_team = [&] {
    if (TEAM_WARPS == 1) __syncwarp();
    else asm volatile("bar.sync %0, %1;" :: "r"(1 + team), "n"(32 * TEAM_WARPS) : "memory");
  };
  auto end_copies = [] { asm volatile("cp.async.commit_group;" ::: "memory"); };

{% if has_copy_engine %}
{{ slab_fetch(read_once=true) }}
  __shared__ unsigned long long barriers[TEAMS][STAGES];
  const u32 full = __cvta_generic_to_shared(barriers[team]);
  if (member == 0) {
    for (int stage = 0; stage < STAGES; stage++) start_barrier(full + 8 * stage, 1);
    publish_tiles();
  }
  sync_team();
  auto fetch_weights = [&](int turn) {
    if (member == 0) fetch_slab(first_byte + stage_of(turn), full + turn % STAGES * 8, turn * TEAMS + team, left);
  };
{% else %}
  // These copies have no cache policy: the assembler of CUDA 13.0 can make an illegal instruction of one that has.
  auto fetch_weights = [&](int turn) {
#pragma unroll
    for (int i = 0; i < STRETCHES; i++) {
      const auto [from, offset, bytes] = stretch_of(i, turn * TEAMS + team, left);
#pragma unroll
      for (int start = 0; start < TILE_COLUMNS * LEVEL_BYTES; start += 512 * TEAM_WARPS)
        if (start < bytes && start + 16 * member < bytes)
          copy_piece(first_byte + stage_of(turn) + offset + start + 16 * member, from + start + 16 * member, true);
    }
  };
{% endif %}
{% if has_norm %}
  constexpr int NORMED = TEAMS * STAGES * STAGE,
                CHUNKS = (STEPS * 16 + {{ threads }} - 1) / {{ threads }};  // of 8 elements, for each thread
  Vector<{{ gain_type }}, 8> gains[CHUNKS];
#pragma unroll
  for (int i = 0; i < CHUNKS; i++)
    gains[i] = ((const Vector<{{ gain_type }}, 8>*)gain)[min(i * {{ threads }} + thread, K / 8 - 1)];
  auto fetch_x = [](int) {};
{% else %}
  auto fetch_x = [&](int turn) {
    const int channel = (turn * TEAMS + team) * 128 + member % 16 * 8;
#pragma unroll
    for (int first = 0; first < ROWS; first += 2 * TEAM_WARPS) {
      const int row = first + member / 16;
      if (row < rows)
        copy_piece(first_byte + stage_of(turn) + SLAB + row * X_PITCH + member % 16 * 16,
                   x + size_t(top + row) * K + min(channel, K - 8), K % 128 == 0 || channel < K);
    }
  };
{% endif %}
#pragma unroll
  for (int turn = 0; turn < STAGES; turn++)
    if (turn < turns) fetch_weights(turn);
  wait_for_inputs();
  let_next_kernel_start();
#pragma unroll
  for (int turn = 0; turn < STAGES; turn++) {
    if (turn < turns) fetch_x(turn);
    end_copies();
  }
  // The epilogue of a thread's first result starts its own loads here.
  auto start_epilogue = [&](int result) {
    return epilogue(max(top + min(result / TILE_COLUMNS, rows - 1), 0), min(left + result % TILE_COLUMNS, COLUMNS - 1));
  };
  const auto finish_first = start_epilogue(thread);

{% if has_norm %}
  uint4 inputs[ROWS][CHUNKS];
#pragma unroll
  for (int i = 0; i < ROWS * CHUNKS; i++) {
    const int row = i / CHUNKS,
              chunk = i % CHUNKS * {{ threads }} + thread;
    inputs[row][i % CHUNKS] = row < M && chunk < K / 8 ? ((const uint4*)x)[row * (K / 8) + chunk] : uint4{};
  }
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    f32 numbers[CHUNKS][8], squares = 0;
#pragma unroll
    for (int i = 0; i < CHUNKS; i++) {
      unpack<T>(inputs[row][i], numbers[i]);
#pragma unroll
      for (int j = 0; j < 8; j++) squares += numbers[i][j] * numbers[i][j];
    }
    const f32 scale = rsqrtf(over_block(squares) / K + {{ epsilon | f32 }});
#pragma unroll
    for (int i = 0; i < CHUNKS; i++) {
      const int chunk = i * {{ threads }} + thread;
      auto normed = [&](int j) { return numbers[i][j] * scale * f32(gains[i].at[j]); };
      auto pair = [&](int j) { return pack(normed(j), normed(j + 1)); };
      if (chunk < STEPS * 16)
        ((uint4*)(tiles + NORMED + row * X_PITCH))[chunk] = make_uint4(pair(0), pair(2), pair(4), pair(6));
    }
  }
  __syncthreads();
{% endif %}

  // The weight is the tensor cores' left operand, so a thread's sums are transposed.
  const int first_column = warp % TEAM_WARPS * TILES * 16;
  f32 sums[TILES][ROW_TILES][4] = {};
{% if scales_sums %}
  // One row leaves seven of the right operand's eight idle. So slice s of x goes into row s, with zeros in the others.
  // That keeps the slices' sums apart, and those are scaled, instead of every weight.
  __shared__ uint4 zeros[TEAMS];
  if (member == 0) zeros[team] = {};
{% endif %}
#pragma unroll 1
  for (int turn = 0; turn < turns; turn++) {
    asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 1) : "memory");
{% if has_copy_engine %}
    await(full + turn % STAGES * 8, turn / STAGES);
{% endif %}
    sync_team();
{% if has_norm %}
    const u32 x_step = first_byte + NORMED + (turn * TEAMS + team) * 256;
{% else %}
    const u32 x_step = first_byte + stage_of(turn) + SLAB;
{% endif %}
    Column columns[TILES][2];
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
      load_columns(columns[tile], tiles + stage_of(turn), first_column + 16 * tile);
{% if scales_sums %}
    f32 slice_sums[TILES][4] = {};
{% endif %}
#pragma unroll
    for (int slice = 0; slice < 8; slice += 2) {
      u32 right[ROW_TILES][4];  // two slices of 8 rows each
#pragma unroll
      for (int i = 0; i < ROW_TILES; i++) {
        u32 from = x_step + min(8 * i + lane % 8, ROWS - 1) * X_PITCH + 32 * slice + lane / 8 * 16;
{% if scales_sums %}
        if (lane % 8 != slice + lane / 16) from = __cvta_generic_to_shared(zeros + team);
{% endif %}
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 { %0, %1, %2, %3}, [%4];"
                     : "=r"(right[i][0]), "=r"(right[i][1]), "=r"(right[i][2]), "=r"(right[i][3])
                     : "r"(from) : "memory");
      }
#pragma unroll
      for (int i = 0; i < 2 * TILES; i++) {
        const int tile = i % TILES,
                  second = i / TILES;
        u32 weights[4];
{% if scales_sums %}
        center(weights, columns[tile], slice + second);
        multiply_half(slice_sums[tile], weights, right[0][2 * second], right[0][2 * second + 1]);
{% else %}
        dequantize(weights, columns[tile], slice + second);
#pragma unroll
        for (int j = 0; j < ROW_TILES; j++)
          multiply_half(sums[tile][j], weights, right[j][2 * second], right[j][2 * second + 1]);
{% endif %}
      }
    }
{% if scales_sums %}
    const T* const slab_scales = (const T*)(tiles + stage_of(turn) + SLAB_COLUMNS * LEVEL_BYTES);
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++) {
      const int column = first_column + i / 2 * 8 + lane / 4,
                block = BLOCKS == 8 ? lane % 4 * 2 + i % 2 : lane % 4 * BLOCKS / 4;
      sums[i / 4][0][i & 2] += slice_sums[i / 4][i % 4] * f32(slab_scales[column * BLOCKS + block]);
    }
{% endif %}
    if (STEPS > TEAMS * STAGES && turn + STAGES < turns) {
      sync_team();
      fetch_weights(turn + STAGES);
      fetch_x(turn + STAGES);
    }
    end_copies();
  }
{% if scales_sums %}
#pragma unroll
  for (int i = 0; i < 4 * TILES; i += 2) sums[i / 4][0][i % 4] = over_warp(sums[i / 4][0][i % 4], 4);
{% endif %}

  // The teams' sums take the rings' place, as [TEAMS, ROWS, PITCH].
  constexpr int PITCH = SLAB_COLUMNS + 4;
  f32* const team_sums = (f32*)tiles;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < TILES * ROW_TILES * 4; i++) {
    const int tile = i / 4 / ROW_TILES,
              row_tile = i / 4 % ROW_TILES,
              row = 8 * row_tile + lane % 4 * 2 + i % 2,
              column = first_column + 16 * tile + i % 4 / 2 * 8 + lane / 4;
    if (row < ROWS) team_sums[(team * ROWS + row) * PITCH + column] = sums[tile][row_tile][i % 4];
  }
  __syncthreads();
  auto complete = [&](int result, decltype(finish_first)& finish) {
    if (result >= rows * TILE_COLUMNS || left + result % TILE_COLUMNS >= COLUMNS) return;
    const f32* const first = team_sums + result / TILE_COLUMNS * PITCH + result % TILE_COLUMNS;
    f32 totals[PARTS] = {};
#pragma unroll
    for (int i = 0; i < TEAMS * PARTS; i++)
      totals[i % PARTS] += first[i / PARTS * ROWS * PITCH + i % PARTS * TILE_COLUMNS];
    finish(totals[0]{% for part in range(1, num_parts) %}, totals[{{ part }}]{% endfor %});
  };
  complete(thread, finish_first);
  if constexpr (ROWS * TILE_COLUMNS > {{ threads }})
    for (int result = thread + {{ threads }}; result < rows * TILE_COLUMNS; result += {{ threads }})
      complete(result, start_epilogue(result));
