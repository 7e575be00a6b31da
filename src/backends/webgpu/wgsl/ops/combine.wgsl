// Folds one of a caller's partial results into a running one, and after the last writes the output. A workgroup takes
// one row, and a thread four dimensions at a time.

struct Params {
    // One tile, whose queries are the rows.
    output: Output,
    // Where the part's output begins, its strides between rows and dimensions, and its type.
    part: vec4u,
    // Where its log-sum-exp begins, and its stride.
    part_lse: vec2u,
    is_first: u32,
    is_last: u32,
}

const OUTPUT_BINDING = 5u;
const THREADS = 32u;

@group(0) @binding(2) var<storage, read> part: array<u32>;
@group(0) @binding(3) var<storage, read> part_lse: array<u32>;
// For each row and four dimensions: (top, total, 0, 0), and the sum.
@group(0) @binding(4) var<storage, read_write> running: array<mat2x4f>;

fn part_element(row: u32, j: u32) -> f32 {
    let index = params.part.x + row * params.part.y + min(j, params.output.dim - 1u) * params.part.z;
    return unpack_element(params.part.w, part[index / elements_per_word(params.part.w)], index);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = workgroup.y;
    let columns = (params.output.dim + 3u) / 4u;
    let bits = part_lse[params.part_lse.x + row * params.part_lse.y];
    for (var column = thread; column < columns; column += THREADS) {
        var sum = RowSum(LOWEST, 0.0, vec4f());
        if params.is_first == 0u {
            let stored = running[row * columns + column];
            sum = RowSum(stored[0].x, stored[0].y, stored[1]);
        }
        if bits != NEGATIVE_INFINITY {
            let j = 4u * column;
            let values = vec4(part_element(row, j), part_element(row, j + 1u), part_element(row, j + 2u),
                              part_element(row, j + 3u));
            let score = bitcast<f32>(bits) * LOG2_E;
            let top = max(sum.top, score);
            let keep = exp2(sum.top - top);
            let weight = exp2(score - top);
            sum = RowSum(top, sum.total * keep + weight, sum.values * keep + values * weight);
        }
        if params.is_last == 0u {
            running[row * columns + column] = mat2x4(vec4(sum.top, sum.total, 0.0, 0.0), sum.values);
        } else {
            write_output(0u, 0u, row, column, sum);
        }
    }
}
