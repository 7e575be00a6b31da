// Flash attention of one tile of rows, over one split of one KV head's pages. A row is a query and a head of its group.
//
// A workgroup is ROW_BLOCKS blocks of four rows, and steps through up to PAGES pages at a time. Decode has one block and
// many pages; prefill has many blocks that share one page through the L1 cache. In each step:
//   scores  a thread owns four tokens and the block's four rows, so no sum crosses threads;
//   values  a thread owns four dimensions and those rows, and teams of threads divide the tokens.
// A mat4x4 has the tokens or dimensions as its columns, and a vec4 is the rows.

struct Params {
    output: Output,
    // The stride between heads, in the unit of a page's address; then, for dense.wgsl, `DenseSide.strides`.
    keys: vec4u,
    values: vec4u,
    // For a basis: how its keys turn.
    rotary: Rotary,
    // Between queries, heads and keys.
    mask_strides: vec3u,
    softcap: f32,
    // For queries/staged.wgsl: the queries' strides between queries, heads and dimensions, their type, head size and
    // scale, and the tables of their rotation.
    source_strides: vec3u,
    source_dtype: u32,
    source_dim: u32,
    scale: f32,
    flips: u32,
    hartley: u32,
    // An item is (first span, spans, tile, slot), (first query's position, its place in the source, its place in the
    // mask, first row's head + 2^16 * rows + 2^24 * continues).
    items: u32,
    // A span is (keys, values, position, tokens + 2^8 * slab of the keys + 2^16 * slab of the values).
    spans: u32,
    kv_heads: u32,
    group: u32,
    query_stride: u32,
    // A query sees the keys from `window` - 1 before it to `reach` after it.
    window: i32,
    reach: i32,
    // Of each head of a basis.
    key_rows: u32,
    value_rows: u32,
    // The pages of a step: PAGES, or a half or a quarter of it and so on, if there are too few to fill the device.
    pages: u32,
    // NONE, for `load_now`.
    none: u32,
}

// The caller's own, or the records of `prepare`.
@group(0) @binding(2) var<storage, read> queries: array<vec4u>;

const BLOCK_THREADS = 16u * PAGES;
const THREADS = BLOCK_THREADS * ROW_BLOCKS;
const VALUE_COLUMNS = VALUE_DIM / 4u;
const TEAM_THREADS = BLOCK_THREADS / TEAMS;
const COLUMNS_PER_THREAD = (VALUE_COLUMNS + TEAM_THREADS - 1u) / TEAM_THREADS;
// There is a second sum of values for a second stage, or for the rows of a basis.
const VALUE_SUMS = VALUE_STAGES + u32(VALUE_BASIS);
const SUMS_PER_THREAD = COLUMNS_PER_THREAD * VALUE_SUMS;

// The weights of a step, from the threads that own tokens to those that own dimensions. Before the first step it holds
// the queries while they are rotated, and after the last the teams' sums. Keys with gains borrow it for their scores.
var<workgroup> exchange: array<vec4u, EXCHANGE_ITEMS>;
const_assert EXCHANGE_ITEMS >= 4u * THREADS;
var<workgroup> page_results: array<array<vec4f, PAGES>, ROW_BLOCKS>;

// For lib/rotation.wgsl.
const DIM = KEY_DIM;
alias WorkItem = vec4f;
alias WorkBits = vec4u;

struct Item {
    tile: u32,
    slot: u32,
    head: u32,
    continues: bool,
}

// One head of one side of a page.
struct Page {
    slab: u32,
    at: u32,
    tokens: u32,
}

// The pages of one step. Bit i of `gained` is set if the threads from 16 * i need a query with gains.
struct Step {
    spans: u32,
    head: u32,
    gained: u32,
}

// Where a step has fewer than PAGES pages, several threads own the same tokens. Each takes a part of the
// dimensions of their keys, and the first gets the sum.
struct Part {
    index: u32,
    count: u32,
}

// The tokens of a step whose values one team sums.
struct ValueShare {
    spans: u32,
    head: u32,
    first_half_page: u32,
    end_half_page: u32,
    // The thread that published the weights of the step's first four tokens.
    first_owner: u32,
}

struct Softmax {
    top: vec4f,
    // These two are over the thread's own tokens, and `sums` over its team's.
    total: vec4f,
    centres: mat2x4f,
    sums: array<mat4x4f, SUMS_PER_THREAD>,
}

fn key_page(span: vec4u, head: u32) -> Page {
    return Page((span.w >> 8u) & 0xffu, span.x + head * params.keys.x, span.w & 0xffu);
}

fn value_page(span: vec4u, head: u32) -> Page {
    return Page(span.w >> 16u, span.y + head * params.values.x, span.w & 0xffu);
}

// Always true, but no compiler can tell. Loads under this condition stay where they are. NVIDIA's compiler would
// otherwise put each off until it is needed, and wait for one after the other.
fn load_now(counter: u32) -> bool {
    return counter != params.none;
}

// The remainder tells a compiler that a lone block is block zero.
fn block_of(thread: u32) -> u32 {
    return thread / BLOCK_THREADS % ROW_BLOCKS;
}

// Of pages `first` and `first` + 1, or of the only one.
fn reduce_two_pages(block: u32, first: u32, is_max: bool) -> vec4f {
    let result = page_results[block][first];
    return select(combine(result, page_results[block][(first + 1u) % PAGES], is_max), result, PAGES == 1u);
}

// Two calls need a barrier between them.
fn reduce_block(thread: u32, of_page: vec4f, is_max: bool) -> vec4f {
    const_assert PAGES <= 8u;
    let block = block_of(thread);
    if thread % 16u == 0u {
        page_results[block][thread / 16u % PAGES] = of_page;
    }
    workgroupBarrier();
    var result = reduce_two_pages(block, 0u, is_max);
    if PAGES > 2u {
        result = combine(result, reduce_two_pages(block, 2u, is_max), is_max);
    }
    if PAGES > 4u {
        let rest = combine(reduce_two_pages(block, 4u, is_max), reduce_two_pages(block, 6u, is_max), is_max);
        result = combine(result, rest, is_max);
    }
    return result;
}

fn block_sum(workgroup: Workgroup, thread: u32, value: vec4f) -> vec4f {
    workgroupBarrier();
    return reduce_block(thread, sum_of_16(workgroup, thread, value), false);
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

fn share_columns(thread: u32, matrix: mat4x4f) {
    exchange[thread] = bitcast<vec4u>(matrix[0]);
    exchange[thread + THREADS] = bitcast<vec4u>(matrix[1]);
    exchange[thread + 2u * THREADS] = bitcast<vec4u>(matrix[2]);
    exchange[thread + 3u * THREADS] = bitcast<vec4u>(matrix[3]);
}

fn join_parts(thread: u32, own: mat4x4f, part: Part) -> mat4x4f {
    workgroupBarrier();
    share_columns(thread, own);
    workgroupBarrier();
    var scores = own;
    for (var other = 1u; other < part.count && part.index == 0u; other++) {
        let at = thread + 16u * params.pages * other;
        scores += mat4x4(bitcast<vec4f>(exchange[at]), bitcast<vec4f>(exchange[at + THREADS]),
                         bitcast<vec4f>(exchange[at + 2u * THREADS]), bitcast<vec4f>(exchange[at + 3u * THREADS]));
    }
    return scores;
}

// A huge top is rounded, which could lift a weight times its scale past one and overflow its digits. The excess is
// subtracted, since NVIDIA's compiler makes a `select` a minimum, which drops a NaN.
fn weight_of(from_top: vec4f, gain: f32) -> vec4f {
    return exp2(from_top - max(from_top + gain, vec4f()));
}

fn pick_row(rows: vec4f, row: u32) -> f32 {
    return bitcast<f32>(pick(bitcast<vec4u>(rows), row));
}

// Adds up the teams, and hands each row's columns to `write_result`.
fn finish(workgroup: Workgroup, thread: u32, item: Item, softmax: ptr<function, Softmax>) {
    let block = block_of(thread);
    let earlier = earlier_result(item, 4u * block);
    if item.continues {
        storageBarrier();
    }
    let top = max((*softmax).top, earlier[0]);
    let own_gain = exp2((*softmax).top - top);
    let earlier_gain = exp2(earlier[0] - top);
    let total = block_sum(workgroup, thread, (*softmax).total) * own_gain + earlier[1] * earlier_gain;
    for (var i = 0u; i < SUMS_PER_THREAD; i++) {
        let stage = i / COLUMNS_PER_THREAD;
        let centre = block_sum(workgroup, thread, select((*softmax).centres[0], (*softmax).centres[1], stage == 1u));
        let sums = add_to_columns((*softmax).sums[i], -centre / f32(TEAMS));
        share_columns(thread, transpose(scale_rows(sums, own_gain)));
        workgroupBarrier();
        let column = thread % TEAM_THREADS + i % COLUMNS_PER_THREAD * TEAM_THREADS;
        for (var r = thread % BLOCK_THREADS / TEAM_THREADS; r < 4u && column < VALUE_COLUMNS; r += TEAMS) {
            var sum = vec4f();
            for (var team = 0u; team < TEAMS; team++) {
                let member = block * BLOCK_THREADS + team * TEAM_THREADS + thread % TEAM_THREADS;
                sum += bitcast<vec4f>(exchange[r * THREADS + member]);
            }
            write_result(item, 4u * block + r, stage * VALUE_COLUMNS + column, pick_row(top, r), pick_row(total, r), sum,
                         pick_row(earlier_gain, r));
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(builtins: Builtins, @builtin(local_invocation_index) thread: u32) {
    let workgroup = workgroup_of(builtins, thread);
    let assigned = tables[params.items + 2u * workgroup.id.y];
    let details = tables[params.items + 2u * workgroup.id.y + 1u];
    let head = workgroup.id.x;
    let item = Item(assigned.z, assigned.w, head, (details.w >> 24u) != 0u);
    let span_count = assigned.y;
    if span_count == 0u {
        return;
    }
    let block = block_of(thread);
    let pages = select(params.pages, 1u, PAGES == 1u);
    let page_index = (thread % BLOCK_THREADS / 16u) & (pages - 1u);
    let part = Part((thread % BLOCK_THREADS / 16u) >> firstTrailingBit(pages), PAGES >> firstTrailingBit(pages));
    let quad = thread % 16u;
    let team = thread % BLOCK_THREADS / TEAM_THREADS;

    // Rows past the tile's last repeat its place, and are dropped at the end.
    let rows = (details.w & 0xffffu) + min(4u * block + vec4(0u, 1u, 2u, 3u), vec4(((details.w >> 16u) & 0xffu) - 1u));
    let row_queries = rows / params.group;
    let row_heads = head * params.group + rows % params.group;
    let positions = bitcast<i32>(details.x) + vec4i(row_queries);
    let source_rows = details.y + row_queries * params.source_strides.x + row_heads * params.source_strides.y;
    let mask_rows = details.z + row_queries * params.mask_strides.x + row_heads * params.mask_strides.y;

    // In this order, no load waits for another that it does not need.
    let own_span = tables[params.spans + assigned.x + min(thread, span_count - 1u)];
    load_key_tables(thread);
    load_value_levels(thread);
    let query = load_query(thread, item, source_rows);
    let own_gains = begin_search_for_gains(thread, own_span, span_count, head);
    rotate_query(workgroup, thread, query);
    var steps_with_gains = find_steps_with_gains(workgroup, thread, query, params.spans + assigned.x, span_count, head,
                                                 pages, own_gains);

    var softmax = Softmax();
    softmax.top = vec4(LOWEST);
    for (var first = 0u; first < span_count; first += pages) {
        // A thread without a page of its own looks at the last, and hides all of it.
        let spans = params.spans + assigned.x + first;
        let span = tables[spans + min(page_index, span_count - first - 1u)];
        let keys = key_page(span, head);
        var tokens = select(0u, keys.tokens, first + page_index < span_count);
        var first_keys = FirstKeys();
        var scale_words = ScaleWords();
        if load_now(first) {
            first_keys = load_first_keys(keys, quad, part);
            scale_words = load_value_scales(value_page(span, head), quad);
        }
        let scales = value_scales(scale_words, quad);
        var mean_share = vec4f();
        if KEY_CENTRED {
            mean_share = key_mean_share(keys, quad, query, first_keys);
        }
        var gained = 0u;
        if (steps_with_gains & 1u) != 0u {
            gained = find_queries_with_gains(thread, keys, tokens > 0u && part.index == 0u);
        }
        var scores = mat4x4f();
        if gained != 0u {
            scores = scores_with_gains(workgroup, thread, Step(spans, head, gained), keys, query, part, &mean_share);
        } else if 4u * quad < tokens {
            scores = key_scores(keys, quad, query, part, first_keys);
        }
        steps_with_gains = (steps_with_gains >> 1u) | (steps_with_gains << 31u);
        if KEY_BASIS && 4u * quad < tokens {
            add_basis_scores(&scores, keys, quad, query, part, head, span.z + 4u * quad);
        }
        if pages < PAGES {
            scores = join_parts(thread, scores, part);
            tokens = select(0u, tokens, part.index == 0u);
        }
        if KEY_CENTRED {
            scores = add_to_columns(scores, sum_of_16(workgroup, thread, mean_share));
        }
        let half_pages = 2u * pages / TEAMS;
        let share = ValueShare(spans, head, team * half_pages, min((team + 1u) * half_pages, 2u * (span_count - first)),
                               block * BLOCK_THREADS);
        // These are on their way during the softmax.
        var values = first_values(share, min(thread % TEAM_THREADS, VALUE_COLUMNS - 1u), 0u);

        scores = apply_softcap(scores);
        scores = apply_mask(scores, mask_rows, span.z + min(4u * quad + vec4(0u, 1u, 2u, 3u), vec4(keys.tokens - 1u)));
        scores = hide_unseen(scores, positions - i32(span.z), i32(4u * quad), i32(tokens));

        // Weights are taken against this step's largest weight times scale, so that digits keep the most of them.
        let gains = log2(max(max(scales[0], scales[1]), vec4(0x1p-60f * VALUE_HEADROOM)));
        let own_top = max(max(scores[0] + gains.x, scores[1] + gains.y), max(scores[2] + gains.z, scores[3] + gains.w));
        let step_top = reduce_block(thread, max_of_16(workgroup, thread, max(own_top, vec4(LOWEST))), true);
        let weights = mat4x4(weight_of(scores[0] - step_top, gains.x), weight_of(scores[1] - step_top, gains.y),
                             weight_of(scores[2] - step_top, gains.z), weight_of(scores[3] - step_top, gains.w));
        let top = max(softmax.top, step_top);
        let keep = exp2(softmax.top - top);
        let gain = exp2(step_top - top);
        softmax.top = top;
        softmax.total = softmax.total * keep + gain * (weights[0] + weights[1] + weights[2] + weights[3]);

        if VALUE_BASIS {
            share_columns(thread, weights);
            workgroupBarrier();
            for (var i = 0u; i < COLUMNS_PER_THREAD; i++) {
                let column = thread % TEAM_THREADS + i * TEAM_THREADS;
                let s = SUMS_PER_THREAD - COLUMNS_PER_THREAD + i;
                if column < VALUE_COLUMNS {
                    softmax.sums[s] = scale_rows(softmax.sums[s], keep) + scale_rows(sum_basis_rows(share, column), gain);
                }
            }
            workgroupBarrier();
        }
        softmax.centres[0] = softmax.centres[0] * keep + gain * publish_weights(thread, 0u, weights, scales[0]);
        if VALUE_STAGES == 2u {
            softmax.centres[1] = softmax.centres[1] * keep + gain * publish_weights(thread, 1u, weights, scales[1]);
        }
        workgroupBarrier();

        for (var i = 0u; i < COLUMNS_PER_THREAD; i++) {
            let column = thread % TEAM_THREADS + i * TEAM_THREADS;
            if column < VALUE_COLUMNS {
                if i > 0u {
                    values = first_values(share, column, 0u);
                }
                let sums = sum_values(share, column, 0u, values);
                softmax.sums[i] = scale_rows(softmax.sums[i], keep) + scale_rows(sums, gain * value_unit(0u));
                if VALUE_STAGES == 2u {
                    let s = SUMS_PER_THREAD - COLUMNS_PER_THREAD + i;
                    let second = sum_values(share, column, 1u, first_values(share, column, 1u));
                    softmax.sums[s] = scale_rows(softmax.sums[s], keep) + scale_rows(second, gain * value_unit(1u));
                }
            }
        }
    }
    finish(workgroup, thread, item, &softmax);
}
