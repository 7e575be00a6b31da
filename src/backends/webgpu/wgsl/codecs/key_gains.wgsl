// Scores against pages with gains G, whose query is R G q. It is rotated afresh in `exchange`, for as many pages and
// blocks at a time as fit there. The 16 threads of each then keep its digits until all are done.
//
// That takes barriers, so a whole step goes this way or not. A workgroup finds out which steps may before its first.
//
// A model with large channels has the same gains on most pages. A workgroup that makes its own query records then makes
// them again with these usual gains, and only the pages that differ from those count as having any.

const GAIN_PIECES = (KEY_DIM * GAIN_BITS + 127u) / 128u;
const QUERIES_AT_ONCE = EXCHANGE_ITEMS / KEY_DIM;
// `exchange` holds the digits of so many slices for every page and block, and a thread makes two of them.
const CHUNK_SLICES = 32u;
const CHUNKS = (QUERY_SLICES + CHUNK_SLICES - 1u) / CHUNK_SLICES;

// The first four pieces, with the bits of any others in the last. As with a `Group`, no loop may index them.
alias GainCodes = array<vec4u, 4>;

var<workgroup> usual_gains: array<vec4u, GAIN_PIECES>;
var<workgroup> found_gains: atomic<u32>;
var<workgroup> uniform_word: u32;
// For each 16 threads: whether they need a query with gains, and the step and the sum of its digits.
var<workgroup> needs_gains: array<u32, THREADS / 16u>;
var<workgroup> gained_steps: array<mat2x4f, THREADS / 16u>;

fn gain_piece(page: Page, i: u32) -> vec4u {
    return key_piece(page.slab, page.at + KEY_GAINS + min(i, GAIN_PIECES - 1u));
}

fn gain_bits(page: Page, i: u32, beyond_usual: bool) -> vec4u {
    if MAKES_QUERIES && beyond_usual {
        return gain_piece(page, i) ^ usual_gains[min(i, GAIN_PIECES - 1u)];
    }
    return gain_piece(page, i);
}

// With `beyond_usual`, only the bits that differ from `usual_gains`.
fn gain_codes(page: Page, beyond_usual: bool) -> GainCodes {
    var codes = GainCodes(gain_bits(page, 0u, beyond_usual), gain_bits(page, 1u, beyond_usual),
                          gain_bits(page, 2u, beyond_usual), gain_bits(page, 3u, beyond_usual));
    for (var i = 4u; i < GAIN_PIECES; i++) {
        codes[3] |= gain_bits(page, i, beyond_usual);
    }
    return codes;
}

fn has_gains(codes: GainCodes) -> bool {
    return any((codes[0] | codes[1] | codes[2] | codes[3]) != vec4u());
}

// Each thread looks at the page of one span, whose codes are on their way while the queries are rotated.
fn begin_search_for_gains(thread: u32, span: vec4u, count: u32, head: u32) -> GainCodes {
    if thread == 0u {
        atomicStore(&found_gains, 0u);
    }
    if thread >= count {
        return GainCodes();
    }
    return gain_codes(key_page(span, head), false);
}

fn step_bit(span_index: u32, pages: u32) -> u32 {
    return 1u << ((span_index >> firstTrailingBit(pages)) % 32u);
}

// Of the spans `first`, `first` + THREADS and so on.
fn own_steps_with_gains(first: u32, spans: u32, count: u32, head: u32, pages: u32, beyond_usual: bool) -> u32 {
    var steps = 0u;
    for (var i = first; i < count; i += THREADS) {
        steps |= select(0u, step_bit(i, pages), has_gains(gain_codes(key_page(tables[spans + i], head), beyond_usual)));
    }
    return steps;
}

// Adds every thread's bits to `found_gains`, and returns that.
fn join_steps(thread: u32, steps: u32) -> u32 {
    if steps != 0u {
        atomicOr(&found_gains, steps);
    }
    workgroupBarrier();
    if thread == 0u {
        uniform_word = atomicLoad(&found_gains);
    }
    return workgroupUniformLoad(&uniform_word);
}

// Each bit is the majority's among three pages, so that one odd page does not decide. Returns whether any is set.
fn choose_usual_gains(thread: u32, spans: u32, count: u32, head: u32) -> bool {
    if thread < GAIN_PIECES {
        let first = gain_piece(key_page(tables[spans], head), thread);
        let middle = gain_piece(key_page(tables[spans + count / 2u], head), thread);
        let last = gain_piece(key_page(tables[spans + count - 1u], head), thread);
        usual_gains[thread] = (first & middle) | (last & (first | middle));
    }
    workgroupBarrier();
    if thread == 0u {
        var bits = vec4u();
        for (var i = 0u; i < GAIN_PIECES; i++) {
            bits |= usual_gains[i];
        }
        uniform_word = u32(any(bits != vec4u()));
        atomicStore(&found_gains, 0u);
    }
    return workgroupUniformLoad(&uniform_word) != 0u;
}

// After a barrier, and with one. Bit i is set if any page has other gains than the query record in the steps i, i + 32
// and so on.
fn find_steps_with_gains(workgroup: Workgroup, thread: u32, query: u32, spans: u32, count: u32, head: u32, pages: u32,
                         own: GainCodes) -> u32 {
    let later = own_steps_with_gains(thread + THREADS, spans, count, head, pages, false);
    let steps = join_steps(thread, select(0u, step_bit(thread, pages), has_gains(own)) | later);
    if !MAKES_QUERIES || steps == 0u {
        return steps;
    }
    if !choose_usual_gains(thread, spans, count, head) {
        return steps;
    }
    let unusual = own_steps_with_gains(thread, spans, count, head, pages, true);
    for (var j = thread % BLOCK_THREADS; j < KEY_DIM; j += BLOCK_THREADS) {
        let gain = gain_in(usual_gains[j * GAIN_BITS / 128u], j);
        set_work(block_of(thread) * KEY_DIM + j, query_channel(query, j) * gain);
    }
    rotate_query(workgroup, thread, query);
    return join_steps(thread, unusual);
}

// Returns `Step.gained`. Only the first part of a page `has_tokens`.
fn find_queries_with_gains(thread: u32, page: Page, has_tokens: bool) -> u32 {
    if thread % 16u == 0u {
        needs_gains[thread / 16u] = u32(has_tokens && has_gains(gain_codes(page, true)));
    }
    workgroupBarrier();
    if thread == 0u {
        var bits = 0u;
        for (var i = 0u; i < THREADS / 16u; i++) {
            bits |= needs_gains[i] << i;
        }
        uniform_word = bits;
    }
    return workgroupUniformLoad(&uniform_word);
}

// As `core::GainTable::exponent_at`, from the piece that holds channel j's code.
fn gain_in(piece: vec4u, j: u32) -> f32 {
    let bit = j * GAIN_BITS;
    let code = pick(piece, bit / 32u % 4u) >> (bit % 32u);
    let exponent = GAIN_STEP * ((code + GAINS_BELOW_ONE) % (1u << GAIN_BITS) - GAINS_BELOW_ONE);
    return bitcast<f32>((127u + exponent) << 23u);
}

fn gain_at(page: Page, j: u32) -> f32 {
    return gain_in(gain_piece(page, j * GAIN_BITS / 128u), j);
}

// The place in `work` of the query for the threads from 16 * i, where the first `done` with gains are over. It is NONE
// if they have none or it is not their turn.
fn place_of(step: Step, i: u32, done: u32) -> u32 {
    let turn = countOneBits(step.gained % (1u << i)) - done;
    return select(NONE, turn * KEY_DIM, ((step.gained >> i) & 1u) != 0u && turn < QUERIES_AT_ONCE);
}

// Each block puts G q into `work`, for those of its pages whose turn it is.
fn write_gained_queries(thread: u32, step: Step, query: u32, done: u32) {
    for (var j = thread % BLOCK_THREADS; j < KEY_DIM; j += BLOCK_THREADS) {
        let channel = query_channel(query, j);
        for (var page = 0u; page < PAGES; page++) {
            let at = place_of(step, thread / BLOCK_THREADS * PAGES + page, done);
            if at != NONE {
                set_work(at + j, channel * gain_at(key_page(tables[step.spans + page], step.head), j));
            }
        }
    }
}

fn work_slice(at: u32, slice: u32) -> mat4x4f {
    if slice >= KEY_DIM / 4u {
        return mat4x4f();
    }
    let first = at + 4u * slice;
    return mat4x4(work(first), work(first + 1u), work(first + 2u), work(first + 3u));
}

// Those of slices 2 * quad and 2 * quad + 1 of each chunk.
alias OwnDigits = array<Digits, 2u * CHUNKS>;

fn own_slice(quad: u32, i: u32) -> u32 {
    return i / 2u * CHUNK_SLICES + 2u * quad + i % 2u;
}

// Unless `at` is NONE, the thread's query lies rotated in `work` from there on, and it takes its digits and mean share.
fn take_gained_query(workgroup: Workgroup, thread: u32, page: Page, stage: u32, at: u32,
                     digits: ptr<function, OwnDigits>, mean_share: ptr<function, vec4f>) {
    let quad = thread % 16u;
    let is_ready = at != NONE;
    var largest = vec4f();
    var share = vec4f();
    for (var i = 0u; i < 2u * CHUNKS && is_ready; i++) {
        let slice = own_slice(quad, i);
        let terms = work_slice(at, slice);
        largest = max(largest, largest_term(terms));
        if KEY_CENTRED && stage == 0u && slice < KEY_DIM / 4u {
            let mean = key_piece(page.slab, page.at + KEY_TAIL + slice / 2u);
            share += terms * unpack_four(BF16, select(mean.xy, mean.zw, i % 2u == 1u));
        }
    }
    let step = step_for(max_of_16(workgroup, thread, largest));
    var sum = vec4f();
    for (var i = 0u; i < 2u * CHUNKS; i++) {
        if is_ready {
            (*digits)[i] = to_digits(scale_rows(work_slice(at, own_slice(quad, i)), 1.0 / step));
            sum += sum_of((*digits)[i]);
        }
    }
    sum = sum_of_16(workgroup, thread, sum);
    if is_ready && quad == 0u {
        gained_steps[thread / 16u] = mat2x4(step, sum);
    }
    if is_ready && stage == 0u {
        *mean_share = share;
    }
}

// The digits of R G q for the pages with gains, and those of the query record for the others.
fn own_digits(workgroup: Workgroup, thread: u32, step: Step, page: Page, query: u32, part: Part, stage: u32,
              mean_share: ptr<function, vec4f>) -> OwnDigits {
    let quad = thread % 16u;
    let first_part = thread / 16u - part.index * params.pages;
    let count = countOneBits(step.gained);
    var digits = OwnDigits();
    for (var done = 0u; done < count; done += QUERIES_AT_ONCE) {
        workgroupBarrier();
        write_gained_queries(thread, step, query, done);
        for (var each = 0u; each <= stage; each++) {
            rotate(thread, min(count - done, QUERIES_AT_ONCE), each);
        }
        take_gained_query(workgroup, thread, page, stage, place_of(step, first_part, done), &digits, mean_share);
    }
    if ((step.gained >> first_part) & 1u) != 0u {
        return digits;
    }
    for (var i = 0u; i < 2u * CHUNKS; i++) {
        digits[i] = query_digits(query, stage, min(own_slice(quad, i), QUERY_SLICES - 1u));
    }
    if quad == 0u {
        gained_steps[thread / 16u] = query_step_and_sum(query, stage);
    }
    return digits;
}

// A slice of the group whose first two are `owner`'s.
fn gained_digits(owner: u32, slice: u32) -> Digits {
    let at = owner + slice / 2u + slice % 2u * 2u * THREADS;
    return Digits(exchange[at], exchange[at + THREADS]);
}

fn add_gained_quarter(products: ptr<function, Products>, group: ptr<function, Group>, owner: u32, stage: u32,
                      quarter: u32) {
    let grid = key_grid(stage);
    let slices = group_slices(grid.bits);
    let slice = quarter * slices / 4u;
    add_products(products, gained_digits(owner, slice), slice_levels(grid, group, slice));
    if slices == 8u {
        add_products(products, gained_digits(owner, slice + 1u), slice_levels(grid, group, slice + 1u));
    }
}

fn stage_scores_with_gains(workgroup: Workgroup, thread: u32, step: Step, page: Page, query: u32, part: Part, stage: u32,
                           mean_share: ptr<function, vec4f>) -> mat4x4f {
    let quad = thread % 16u;
    let grid = key_grid(stage);
    let column = Page(page.slab, page.at + quad, page.tokens);
    let slices = group_slices(grid.bits);
    let scale_words = key_piece(page.slab, page.at + KEY_SCALES[stage] + quad / 2u);
    var digits = own_digits(workgroup, thread, step, page, query, part, stage, mean_share);
    var products = Products();
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        let first_group = chunk * CHUNK_SLICES / slices;
        let end = min(first_group + CHUNK_SLICES / slices, QUERY_SLICES / slices);
        var next = key_group(column, stage, min(first_group + part.index, end - 1u));
        workgroupBarrier();
        exchange[thread] = digits[2u * chunk].high;
        exchange[thread + THREADS] = digits[2u * chunk].low;
        exchange[thread + 2u * THREADS] = digits[2u * chunk + 1u].high;
        exchange[thread + 3u * THREADS] = digits[2u * chunk + 1u].low;
        workgroupBarrier();
        for (var g = first_group + part.index; g < end; g += part.count) {
            var group = next;
            let has_more = g + part.count < end;
            let coming = select(g, g + part.count, has_more);
            if !reloads_by_rows(grid.bits) && has_more {
                next = key_group(column, stage, coming);
            }
            let owner = thread - quad + (g - first_group) * slices / 2u;
            add_gained_quarter(&products, &group, owner, stage, 0u);
            reload_key_row(&next, column, stage, coming, 0u);
            add_gained_quarter(&products, &group, owner, stage, 1u);
            reload_key_row(&next, column, stage, coming, 1u);
            add_gained_quarter(&products, &group, owner, stage, 2u);
            reload_key_row(&next, column, stage, coming, 2u);
            add_gained_quarter(&products, &group, owner, stage, 3u);
            reload_key_row(&next, column, stage, coming, 3u);
        }
    }
    return scale_columns(unscaled_scores(products, grid, part, gained_steps[thread / 16u]), unpack_scales(scale_words, quad));
}

// As `key_scores`, for the whole workgroup to call. For a page with gains it replaces the `key_mean_share`.
fn scores_with_gains(workgroup: Workgroup, thread: u32, step: Step, page: Page, query: u32, part: Part,
                     mean_share: ptr<function, vec4f>) -> mat4x4f {
    var scores = stage_scores_with_gains(workgroup, thread, step, page, query, part, 0u, mean_share);
    if KEY_STAGES == 2u {
        scores += stage_scores_with_gains(workgroup, thread, step, page, query, part, 1u, mean_share);
    }
    return scores;
}
