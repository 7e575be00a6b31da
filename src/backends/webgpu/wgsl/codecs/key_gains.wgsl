// Scores against pages with gains G. Their query is R G q = R q + the sum over gains of (g - 1) * q[c] * R e_c, where c
// is the gain's channel. The 16 threads of a page make its digits 128 dimensions at a time, in `exchange`.
//
// That takes barriers, so a whole step goes this way or not. A workgroup finds out which steps do before its first.

// [stage][channel][dimension]: `Quantizer::columns`.
@group(0) @binding(3) var<storage, read> columns: array<vec4f>;

const CHUNK_SLICES = 32u;

var<workgroup> found_gains: atomic<u32>;
// The same, for `workgroupUniformLoad`.
var<workgroup> all_found_gains: u32;

fn first_gains(span: u32, head: u32) -> u32 {
    let page = key_page(tables[span], head);
    return key_piece(page.slab, page.at + KEY_GAINS).x;
}

// Looks at one page for each thread, which is on its way while the queries are rotated.
fn begin_search_for_gains(thread: u32, spans: u32, count: u32, head: u32) -> u32 {
    if thread == 0u {
        atomicStore(&found_gains, 0u);
    }
    if thread >= count {
        return 0u;
    }
    return first_gains(spans + thread, head);
}

// After a barrier. Bit i is set if any page has gains in the steps i, i + 32 and so on.
fn find_steps_with_gains(thread: u32, spans: u32, count: u32, head: u32, pages: u32, own_gains: u32) -> u32 {
    let shift = firstTrailingBit(pages);
    var steps = u32(own_gains != 0u) << ((thread >> shift) % 32u);
    for (var i = thread + THREADS; i < count; i += THREADS) {
        steps |= u32(first_gains(spans + i, head) != 0u) << ((i >> shift) % 32u);
    }
    if steps != 0u {
        atomicOr(&found_gains, steps);
    }
    workgroupBarrier();
    if thread == 0u {
        all_found_gains = atomicLoad(&found_gains);
    }
    return workgroupUniformLoad(&all_found_gains);
}

// One entry of a page's list: (g - 1) * q[c], and where a stage has its column, or NONE if it is unused.
struct Correction {
    weight: vec4f,
    column: u32,
}

fn read_correction(page: Page, query: u32, slot: u32) -> Correction {
    let words = key_piece(page.slab, page.at + KEY_GAINS + slot % GAIN_SLOTS / 8u);
    let entry = (pick(words, slot / 2u % 4u) >> (16u * (slot % 2u))) & 0xffffu;
    // A pool of the caller's may hold anything.
    let channel = min(entry % (1u << GAIN_CHANNEL_BITS), KEY_DIM - 1u);
    return Correction((gain_of(i32(entry >> GAIN_CHANNEL_BITS)) - 1.0) * query_channel(query, channel),
                      select(channel * (KEY_DIM / 4u), NONE, entry == 0u));
}

// Four dimensions of R q. The record has floats for the first stage, whose mean needs them, and only digits for the second.
fn rotated_slice(query: u32, stage: u32, slice: u32) -> mat4x4f {
    if stage == 1u {
        return scale_rows(from_digits(query_digits(query, stage, slice)),
                          bitcast<vec4f>(query_item(query, query_step_at(stage))));
    }
    return mat4x4(bitcast<vec4f>(query_item(query, rotated_query_at(4u * slice))),
                  bitcast<vec4f>(query_item(query, rotated_query_at(4u * slice + 1u))),
                  bitcast<vec4f>(query_item(query, rotated_query_at(4u * slice + 2u))),
                  bitcast<vec4f>(query_item(query, rotated_query_at(4u * slice + 3u))));
}

// Dimensions 8 * piece to 8 * piece + 7 of R G q, or zeros past the last. Thread i of the page brings entry i.
fn gained_query(thread: u32, query: u32, stage: u32, piece: u32, own: Correction) -> array<mat4x4f, 2> {
    workgroupBarrier();
    exchange[thread] = bitcast<vec4u>(own.weight);
    exchange[thread + THREADS] = vec4(own.column);
    workgroupBarrier();
    var first = mat4x4f();
    var second = mat4x4f();
    if piece < KEY_DIM / 8u {
        first = rotated_slice(query, stage, 2u * piece);
        second = rotated_slice(query, stage, 2u * piece + 1u);
        for (var slot = 0u; slot < GAIN_SLOTS; slot++) {
            let owner = (thread & ~15u) + slot;
            let column = exchange[owner + THREADS].x;
            if column == NONE {
                break;
            }
            let at = stage * (KEY_DIM * KEY_DIM / 4u) + column + 2u * piece;
            add_outer_product(&first, exchange[owner], columns[at]);
            add_outer_product(&second, exchange[owner], columns[at + 1u]);
        }
    }
    return array(first, second);
}

// Thread i of the page leaves the digits of slices 2 * i and 2 * i + 1 in `exchange`. Returns their step and their sum.
fn share_digits(workgroup: Workgroup, thread: u32, slices: array<mat4x4f, 2>) -> mat2x4f {
    let step = step_for(max_of_16(workgroup, thread, max(largest_term(slices[0]), largest_term(slices[1]))));
    let first = to_digits(scale_rows(slices[0], 1.0 / step));
    let second = to_digits(scale_rows(slices[1], 1.0 / step));
    workgroupBarrier();
    exchange[thread] = first.high;
    exchange[thread + THREADS] = first.low;
    exchange[thread + 2u * THREADS] = second.high;
    exchange[thread + 3u * THREADS] = second.low;
    workgroupBarrier();
    return mat2x4(step, sum_of_16(workgroup, thread, sum_of(first) + sum_of(second)));
}

fn stage_scores_with_gains(workgroup: Workgroup, thread: u32, page: Page, query: u32, part: Part, stage: u32,
                           own: Correction, mean_share: ptr<function, vec4f>) -> mat4x4f {
    let quad = thread % 16u;
    let grid = key_grid(stage);
    let column = Page(page.slab, page.at + quad, page.tokens);
    let slices = group_slices(grid.bits);
    let scale_words = key_piece(page.slab, page.at + KEY_SCALES[stage] + quad / 2u);
    var scores = mat4x4f();
    for (var first_slice = 0u; first_slice < QUERY_SLICES; first_slice += CHUNK_SLICES) {
        let begin = first_slice / slices + part.index;
        let end = min(first_slice + CHUNK_SLICES, QUERY_SLICES) / slices;
        let piece = first_slice / 2u + quad;
        // These are on their way while the query is made.
        var next = key_group(column, stage, min(begin, end - 1u));
        var mean = vec4u();
        if KEY_CENTRED && stage == 0u && piece < KEY_DIM / 8u {
            mean = key_piece(page.slab, page.at + KEY_TAIL + piece);
        }

        let gained = gained_query(thread, query, stage, piece, own);
        if KEY_CENTRED && stage == 0u {
            *mean_share += gained[0] * unpack_four(BF16, mean.xy) + gained[1] * unpack_four(BF16, mean.zw);
        }
        let step_and_sum = share_digits(workgroup, thread, gained);

        var products = Products();
        for (var g = begin; g < end; g += part.count) {
            var group = next;
            if g + part.count < end {
                next = key_group(column, stage, g + part.count);
            }
            let owner = thread - quad + (slices * g - first_slice) / 2u;
            if after_loads(g) {
                for (var slice = 0u; slice < slices; slice++) {
                    let at = owner + slice / 2u + slice % 2u * 2u * THREADS;
                    add_products(&products, Digits(exchange[at], exchange[at + THREADS]), slice_levels(grid, &group, slice));
                }
            }
        }
        scores += unscaled_scores(products, grid, part, step_and_sum[0], step_and_sum[1]);
    }
    return scale_columns(scores, unpack_scales(scale_words, quad));
}

// As `key_scores` and `key_mean_share`, for a page with or without gains. The whole workgroup must call it.
fn scores_with_gains(workgroup: Workgroup, thread: u32, page: Page, query: u32, part: Part,
                     mean_share: ptr<function, vec4f>) -> mat4x4f {
    let own = read_correction(page, query, thread % 16u);
    var scores = stage_scores_with_gains(workgroup, thread, page, query, part, 0u, own, mean_share);
    if KEY_STAGES == 2u {
        scores += stage_scores_with_gains(workgroup, thread, page, query, part, 1u, own, mean_share);
    }
    return scores;
}
