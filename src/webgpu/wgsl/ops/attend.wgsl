// Flash attention of one tile of rows, over one split of one KV head's pages. A row is a query and a head of its group.
//
// A workgroup is ROW_BLOCKS blocks of four rows, and steps through PAGES pages at a time. Decode has one block and
// many pages; prefill has many blocks that share one page through the L1 cache. In each step:
//   scores  a thread owns four tokens and the block's four rows, so no sum crosses threads;
//   values  a thread owns four dimensions and those rows, and teams of threads divide the tokens.
// A mat4x4 has the tokens or dimensions as its columns, and a vec4 is the rows.

struct Params {
    // An item is (first span, spans, tile, slot), (first query's position, first row's head, slot is in use, 0).
    items: u32,
    // A span is (keys, values, position, tokens), with offsets in vec4.
    spans: u32,
    kv_heads: u32,
    group: u32,
    query_stride: u32,
    // A query sees the keys from `window` - 1 before it to `reach` after it.
    window: i32,
    reach: i32,
    softcap: f32,
}

@group(0) @binding(2) var<storage, read> queries: array<vec4u>;
@group(0) @binding(3) var<storage, read> keys: array<vec4u>;
@group(0) @binding(4) var<storage, read> values: array<vec4u>;
// [slot][kv head][row]: (top, total, 0, 0), and then each stage's sum of values, under weights 2^(score - top).
@group(0) @binding(5) var<storage, read_write> partials: array<vec4f>;

const BLOCK_THREADS = 16u * PAGES;
const THREADS = BLOCK_THREADS * ROW_BLOCKS;
const VALUE_COLUMNS = VALUE_DIM / 4u;
const TEAM_THREADS = BLOCK_THREADS / TEAMS;
const COLUMNS_PER_THREAD = (VALUE_COLUMNS + TEAM_THREADS - 1u) / TEAM_THREADS;
const SUMS_PER_THREAD = COLUMNS_PER_THREAD * VALUE_STAGES;
const PARTIAL_STRIDE = 1u + VALUE_STAGES * VALUE_COLUMNS;

// The weights of a step, from the threads that own tokens to those that own dimensions. At the end, the teams' sums.
var<workgroup> exchange: array<vec4u, 4u * THREADS>;
var<workgroup> page_results: array<vec4f, THREADS / 16u>;
var<workgroup> shared_span_count: u32;

// The tokens of a step whose values one team sums.
struct ValueShare {
    spans: u32,
    head_offset: u32,
    first_half_page: u32,
    end_half_page: u32,
    // The thread that published the weights of the step's first four tokens.
    first_owner: u32,
}

// Two calls need a barrier between them.
fn reduce_block(thread: u32, of_page: vec4f, is_max: bool) -> vec4f {
    if thread % 16u == 0u {
        page_results[thread / 16u] = of_page;
    }
    workgroupBarrier();
    let first = thread / BLOCK_THREADS * PAGES;
    var result = page_results[first];
    for (var i = 1u; i < PAGES; i++) {
        result = select(result + page_results[first + i], max(result, page_results[first + i]), is_max);
    }
    return result;
}

fn block_sum(thread: u32, value: vec4f) -> vec4f {
    workgroupBarrier();
    return reduce_block(thread, sum_of_16(thread, value), false);
}

fn scale_rows(matrix: mat4x4f, rows: vec4f) -> mat4x4f {
    return mat4x4(matrix[0] * rows, matrix[1] * rows, matrix[2] * rows, matrix[3] * rows);
}

fn scale_columns(matrix: mat4x4f, columns: vec4f) -> mat4x4f {
    return mat4x4(matrix[0] * columns.x, matrix[1] * columns.y, matrix[2] * columns.z, matrix[3] * columns.w);
}

fn add_to_columns(matrix: mat4x4f, rows: vec4f) -> mat4x4f {
    return matrix + mat4x4(rows, rows, rows, rows);
}

// Through exp2, since `tanh` may overflow. Near zero the quotient loses its digits, and a series takes over.
fn capped(scores: vec4f) -> vec4f {
    let x = scores / params.softcap;
    let decay = exp2(-2.0 * LOG2_E * abs(x));
    let series = x * (1.0 + x * x * (x * x * (2.0 / 15.0) - 1.0 / 3.0));
    return params.softcap * select(sign(x) * (1.0 - decay) / (1.0 + decay), series, abs(x) < vec4(0.1));
}

// A hidden score lies far below LOWEST, where every running maximum starts, so that its weight is zero.
fn masked(scores: vec4f, slot: i32, begin: vec4i, end: vec4i) -> vec4f {
    return select(vec4(4.0 * LOWEST), scores, (vec4(slot) >= begin) & (vec4(slot) < end));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let item = tables[params.items + 2u * workgroup.y];
    let details = tables[params.items + 2u * workgroup.y + 1u];
    let head = workgroup.x;
    let block = thread / BLOCK_THREADS;
    let page = thread % BLOCK_THREADS / 16u;
    let quad = thread % 16u;
    let team = thread % BLOCK_THREADS / TEAM_THREADS;
    let first_column = thread % TEAM_THREADS;
    let query = ((item.z * ROW_BLOCKS + block) * params.kv_heads + head) * params.query_stride;
    let positions = bitcast<i32>(details.x) + vec4i((details.y + 4u * block + vec4(0u, 1u, 2u, 3u)) / params.group);

    load_key_levels(thread);
    load_value_levels(thread);
    if thread == 0u {
        shared_span_count = item.y;
    }
    let span_count = workgroupUniformLoad(&shared_span_count);

    var top = vec4(LOWEST);
    var total = vec4f();
    var centres = mat2x4f();
    var sums = array<mat4x4f, SUMS_PER_THREAD>();
    for (var first = 0u; first < span_count; first += PAGES) {
        let spans = params.spans + item.x + first;
        var span = vec4u();
        var scores = mat4x4f();
        var mean_share = vec4f();
        var scales = mat2x4f();
        if first + page < span_count {
            span = tables[spans + page];
            scales = value_scales(span.y + head * VALUE_HEAD, quad);
            mean_share = key_mean_share(span.x + head * KEY_HEAD, quad, query);
            if 4u * quad < span.w {
                scores = key_scores(span.x + head * KEY_HEAD, quad, query);
            }
        }
        if KEY_CENTRED {
            scores = add_to_columns(scores, sum_of_16(thread, mean_share));
        }
        if params.softcap > 0.0 {
            scores = mat4x4(capped(scores[0]), capped(scores[1]), capped(scores[2]), capped(scores[3]));
        }
        let slot = i32(4u * quad);
        let begin = positions - i32(span.z) - (params.window - 1);
        let end = min(positions - i32(span.z) + params.reach, vec4(i32(span.w) - 1)) + 1;
        if begin.w > slot || end.x < slot + 4 {
            scores = mat4x4(masked(scores[0], slot, begin, end), masked(scores[1], slot + 1, begin, end),
                            masked(scores[2], slot + 2, begin, end), masked(scores[3], slot + 3, begin, end));
        }

        // Weights are taken against this step's largest weight times scale, so that digits keep the most of them.
        let gains = log2(max(max(scales[0], scales[1]), vec4(0x1p-60f)));
        let own_top = max(max(scores[0] + gains.x, scores[1] + gains.y), max(scores[2] + gains.z, scores[3] + gains.w));
        let step_top = reduce_block(thread, max_of_16(thread, max(own_top, vec4(LOWEST))), true);
        let weights = mat4x4(exp2(scores[0] - step_top), exp2(scores[1] - step_top), exp2(scores[2] - step_top),
                             exp2(scores[3] - step_top));
        let new_top = max(top, step_top);
        let keep = exp2(top - new_top);
        let gain = exp2(step_top - new_top);
        top = new_top;
        total = total * keep + gain * (weights[0] + weights[1] + weights[2] + weights[3]);
        centres[0] = centres[0] * keep + gain * publish_weights(thread, 0u, scale_columns(weights, scales[0]));
        if VALUE_STAGES == 2u {
            centres[1] = centres[1] * keep + gain * publish_weights(thread, 1u, scale_columns(weights, scales[1]));
        }
        workgroupBarrier();

        let half_pages = 2u * PAGES / TEAMS;
        let share = ValueShare(spans, head * VALUE_HEAD, team * half_pages,
                               min((team + 1u) * half_pages, 2u * (span_count - first)), block * BLOCK_THREADS);
        for (var i = 0u; i < COLUMNS_PER_THREAD; i++) {
            let column = first_column + i * TEAM_THREADS;
            if column < VALUE_COLUMNS {
                sums[i] = scale_rows(sums[i], keep) + scale_rows(sum_values(share, column, 0u), gain);
                if VALUE_STAGES == 2u {
                    let second = SUMS_PER_THREAD - COLUMNS_PER_THREAD + i;
                    sums[second] = scale_rows(sums[second], keep) + scale_rows(sum_values(share, column, 1u), gain);
                }
            }
        }
    }

    // Add up the teams. If an earlier dispatch has used the slot for other pages, its result joins in.
    let record = ((item.w * params.kv_heads + head) * ROW_BLOCKS + block) * 4u * PARTIAL_STRIDE;
    let continues = details.z != 0u;
    var earlier = mat4x4(vec4(LOWEST), vec4f(), vec4f(), vec4f());
    if continues {
        earlier = transpose(mat4x4(partials[record], partials[record + PARTIAL_STRIDE],
                                   partials[record + 2u * PARTIAL_STRIDE], partials[record + 3u * PARTIAL_STRIDE]));
    }
    storageBarrier();
    let final_top = max(top, earlier[0]);
    let own_gain = exp2(top - final_top);
    let earlier_gain = exp2(earlier[0] - final_top);
    let final_total = block_sum(thread, total) * own_gain + earlier[1] * earlier_gain;
    let row = thread % BLOCK_THREADS;
    if row < 4u {
        partials[record + row * PARTIAL_STRIDE] = vec4(final_top[row], final_total[row], 0.0, 0.0);
    }
    for (var i = 0u; i < SUMS_PER_THREAD; i++) {
        let stage = i / COLUMNS_PER_THREAD;
        let centre = block_sum(thread, select(centres[0], centres[1], stage == 1u)) / f32(TEAMS);
        let by_row = transpose(scale_rows(add_to_columns(sums[i], -centre), own_gain));
        exchange[thread] = bitcast<vec4u>(by_row[0]);
        exchange[thread + THREADS] = bitcast<vec4u>(by_row[1]);
        exchange[thread + 2u * THREADS] = bitcast<vec4u>(by_row[2]);
        exchange[thread + 3u * THREADS] = bitcast<vec4u>(by_row[3]);
        workgroupBarrier();
        let column = first_column + i % COLUMNS_PER_THREAD * TEAM_THREADS;
        for (var r = team; r < 4u && column < VALUE_COLUMNS; r += TEAMS) {
            let at = record + r * PARTIAL_STRIDE + 1u + stage * VALUE_COLUMNS + column;
            var sum = vec4f();
            if continues {
                sum = partials[at] * earlier_gain[r];
            }
            for (var t = 0u; t < TEAMS; t++) {
                sum += bitcast<vec4f>(exchange[r * THREADS + block * BLOCK_THREADS + t * TEAM_THREADS + first_column]);
            }
            partials[at] = sum;
        }
    }
}
