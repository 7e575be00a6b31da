// Copies tokens into an exact page. A workgroup takes one head of one job, and a thread one word at a time.

const THREADS = 128u;
const PER_WORD = select(2u, 1u, DTYPE == F32);

fn checked_element(job: Job, token: u32, j: u32) -> f32 {
    let bits = source_bits(job, token, j);
    mark(token, magnitude_of(SOURCE_DTYPE, bits) > params.range);
    return unpack_element(SOURCE_DTYPE, bits, 0u);
}

fn set_word(job: Job, token: u32, j: u32, word: u32) {
    set_page_word(job.page_slab, job.page + exact_place(job.slot + token, j) / PER_WORD, word);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = read_job(workgroup.y, workgroup.x);
    if job.slots == 0u {
        return;
    }
    for (var i = thread * PER_WORD; i < job.tokens * DIM; i += THREADS * PER_WORD) {
        let token = i / DIM;
        let j = i % DIM;
        let x = checked_element(job, token, j);
        var word = bitcast<u32>(x);
        if DTYPE != F32 {
            word = pack_pair(DTYPE, vec2(x, checked_element(job, token, j + 1u)));
        }
        set_word(job, token, j, word);
    }
    share_bad_tokens(thread, job);
    if all(bad_tokens == vec2u()) && job.slots == job.tokens {
        return;
    }
    // A thread has the same words as above, so its second write is the one that stays.
    for (var i = thread * PER_WORD; i < job.slots * DIM; i += THREADS * PER_WORD) {
        if is_bad_token(job, i / DIM) {
            set_word(job, i / DIM, i % DIM, select(0u, NAN_WORD, IS_KEYS));
        }
    }
}
