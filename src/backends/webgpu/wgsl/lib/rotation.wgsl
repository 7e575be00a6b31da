// `core::Rotation` on vectors of DIM items in workgroup memory. The kernel declares `exchange`, an array of `WorkBits`
// that hold `WorkItem`s, and passes the tables: `params.flips` has an entry for each eight coordinates, with a byte for
// each round of each stage, and `params.hartley` a weight for each block.

const BLOCK_SIZE = DIM & ~(DIM - 1u);
const BLOCKS = DIM / BLOCK_SIZE;
const NO_FLIPS = 7u;

var<workgroup> flip_masks: array<vec2u, DIM / 8u>;

// Each eight items are shuffled among themselves, so that threads which stride by eight meet different memory banks.
fn work_place(i: u32) -> u32 {
    return i ^ (((i >> 3u) ^ (i >> 6u)) & 7u);
}

fn work(i: u32) -> WorkItem {
    return bitcast<WorkItem>(exchange[work_place(i)]);
}

// The place of item `at` + `offset`, where the two share no bit. Places are linear in the bits, so that this takes one
// instruction for each further item.
fn place_beside(at: u32, offset: u32) -> u32 {
    return work_place(at) ^ work_place(offset);
}

fn work_beside(at: u32, offset: u32) -> WorkItem {
    return bitcast<WorkItem>(exchange[place_beside(at, offset)]);
}

fn set_work(i: u32, item: WorkItem) {
    exchange[work_place(i)] = bitcast<WorkBits>(item);
}

// Must precede the first rotation. Early, its latency hides behind that of the kernel's own first loads.
fn load_flips(thread: u32) {
    const_assert DIM / 8u <= THREADS;
    if thread < DIM / 8u {
        flip_masks[thread] = tables[params.flips + thread].xy;
    }
}

fn hartley_weight(angle: u32) -> f32 {
    return bitcast<f32>(table_word(params.hartley, angle));
}

// Bit 0 is item i's, and the next bits are those of the rest of its eight.
fn flips_from(i: u32, round: u32) -> u32 {
    let masks = flip_masks[i % DIM / 8u];
    return select(masks.x, masks.y, round >= 4u) >> (8u * (round % 4u) + i % 8u);
}

fn flipped(at: u32, offset: u32, flips: u32, gain: f32) -> WorkItem {
    return work_beside(at, offset) * bitcast<f32>(bitcast<u32>(gain) ^ ((flips >> offset) << 31u));
}

fn set_four(at: u32, gap: u32, a: WorkItem, b: WorkItem, c: WorkItem, d: WorkItem) {
    exchange[place_beside(at, 0u)] = bitcast<WorkBits>((a + b) + (c + d));
    exchange[place_beside(at, gap)] = bitcast<WorkBits>((a - b) + (c - d));
    exchange[place_beside(at, 2u * gap)] = bitcast<WorkBits>((a + b) - (c + d));
    exchange[place_beside(at, 3u * gap)] = bitcast<WorkBits>((a - b) - (c - d));
}

fn flip_and_mix(thread: u32, items: u32, round: u32) {
    // With one block there is no Hartley pass to carry the round's normalisation, so the flips do.
    let gain = select(1.0, inverseSqrt(f32(DIM)), BLOCKS == 1u);
    for (var at = 8u * thread; at < items; at += 8u * THREADS) {
        let flips = flips_from(at, round);
        let x = array(flipped(at, 0u, flips, gain), flipped(at, 1u, flips, gain), flipped(at, 2u, flips, gain),
                      flipped(at, 3u, flips, gain), flipped(at, 4u, flips, gain), flipped(at, 5u, flips, gain),
                      flipped(at, 6u, flips, gain), flipped(at, 7u, flips, gain));
        set_four(at, 1u, x[0] + x[4], x[1] + x[5], x[2] + x[6], x[3] + x[7]);
        set_four(at + 4u, 1u, x[0] - x[4], x[1] - x[5], x[2] - x[6], x[3] - x[7]);
    }
    workgroupBarrier();
    var gap = 8u;
    for (; 4u * gap <= BLOCK_SIZE; gap *= 4u) {
        for (var i = thread; i < items / 4u; i += THREADS) {
            let at = 4u * i - 3u * (i & (gap - 1u));
            set_four(at, gap, work(at), work_beside(at, gap), work_beside(at, 2u * gap), work_beside(at, 3u * gap));
        }
        workgroupBarrier();
    }
    if gap < BLOCK_SIZE {
        for (var i = thread; i < items / 2u; i += THREADS) {
            let at = 2u * i - (i & (gap - 1u));
            let a = work(at);
            let b = work(at + gap);
            set_work(at, a + b);
            set_work(at + gap, a - b);
        }
        workgroupBarrier();
    }
    if BLOCKS > 1u {
        for (var i = thread; i < items / BLOCKS; i += THREADS) {
            let at = i / BLOCK_SIZE * DIM + i % BLOCK_SIZE;
            var before: array<WorkItem, BLOCKS>;
            for (var b = 0u; b < BLOCKS; b++) {
                before[b] = work(at + b * BLOCK_SIZE);
            }
            for (var a = 0u; a < BLOCKS; a++) {
                var sum = WorkItem();
                for (var b = 0u; b < BLOCKS; b++) {
                    sum += hartley_weight(a * b % BLOCKS) * before[b];
                }
                set_work(at + a * BLOCK_SIZE, sum);
            }
        }
        workgroupBarrier();
    }
}

// Both begin and end with a barrier.
fn rotate(thread: u32, vectors: u32, stage: u32) {
    workgroupBarrier();
    for (var round = 3u * stage; round < 3u * stage + 3u; round++) {
        flip_and_mix(thread, vectors * DIM, round);
    }
}

fn rotate_back(thread: u32, stage: u32) {
    workgroupBarrier();
    for (var round = 3u; round > 0u; round--) {
        flip_and_mix(thread, DIM, select(3u * stage + round, NO_FLIPS, round == 3u));
    }
    for (var i = thread; i < DIM; i += THREADS) {
        set_work(i, flipped(i, 0u, flips_from(i, 3u * stage), 1.0));
    }
    workgroupBarrier();
}
