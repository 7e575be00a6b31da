// `core::Rotation` on vectors of DIM items in workgroup memory. The kernel declares `work`, an array of `WorkItem`,
// and passes the tables: `params.flips` has a word for each coordinate, with three bits for each stage, and
// `params.hartley` a weight for each block.

const BLOCK_SIZE = DIM & ~(DIM - 1u);
const BLOCKS = DIM / BLOCK_SIZE;

fn hartley_weight(angle: u32) -> f32 {
    return bitcast<f32>(table_word(params.hartley, angle));
}

// With one block there is no Hartley pass to carry the round's normalisation, so the flips do.
fn flip(thread: u32, items: u32, bit: u32) {
    let gain = select(1.0, hartley_weight(0u), BLOCKS == 1u);
    for (var i = thread; i < items; i += THREADS) {
        work[i] *= select(gain, -gain, ((table_word(params.flips, i % DIM) >> bit) & 1u) != 0u);
    }
    workgroupBarrier();
}

fn mix_coordinates(thread: u32, items: u32) {
    var gap = 1u;
    for (; 4u * gap <= BLOCK_SIZE; gap *= 4u) {
        for (var i = thread; i < items / 4u; i += THREADS) {
            let at = 4u * i - 3u * (i & (gap - 1u));
            let a = work[at];
            let b = work[at + gap];
            let c = work[at + 2u * gap];
            let d = work[at + 3u * gap];
            work[at] = (a + b) + (c + d);
            work[at + gap] = (a - b) + (c - d);
            work[at + 2u * gap] = (a + b) - (c + d);
            work[at + 3u * gap] = (a - b) - (c - d);
        }
        workgroupBarrier();
    }
    if gap < BLOCK_SIZE {
        for (var i = thread; i < items / 2u; i += THREADS) {
            let at = 2u * i - (i & (gap - 1u));
            let a = work[at];
            let b = work[at + gap];
            work[at] = a + b;
            work[at + gap] = a - b;
        }
        workgroupBarrier();
    }
    if BLOCKS > 1u {
        for (var i = thread; i < items / BLOCKS; i += THREADS) {
            let at = i / BLOCK_SIZE * DIM + i % BLOCK_SIZE;
            var before: array<WorkItem, BLOCKS>;
            for (var b = 0u; b < BLOCKS; b++) {
                before[b] = work[at + b * BLOCK_SIZE];
            }
            for (var a = 0u; a < BLOCKS; a++) {
                var sum = WorkItem();
                for (var b = 0u; b < BLOCKS; b++) {
                    sum += hartley_weight(a * b % BLOCKS) * before[b];
                }
                work[at + a * BLOCK_SIZE] = sum;
            }
        }
        workgroupBarrier();
    }
}

// Both begin and end with a barrier.
fn rotate(thread: u32, vectors: u32, stage: u32) {
    workgroupBarrier();
    for (var bit = 3u * stage; bit < 3u * stage + 3u; bit++) {
        flip(thread, vectors * DIM, bit);
        mix_coordinates(thread, vectors * DIM);
    }
}

fn rotate_back(thread: u32, vectors: u32, stage: u32) {
    workgroupBarrier();
    for (var bit = 3u * stage + 3u; bit > 3u * stage; bit--) {
        mix_coordinates(thread, vectors * DIM);
        flip(thread, vectors * DIM, bit - 1u);
    }
}
