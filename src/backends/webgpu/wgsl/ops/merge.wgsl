// Joins the partial results of one row into its output. A thread owns four dimensions, and teams divide the slots.
// Sums of quantized values are joined in their rotated space, and rotated back once. Sums of the rows of
// a basis are not rotated.

struct Params {
    // The first entry of a tile ends in its cold slots + 2^16 * its exact slots. Its first slots are packed likewise.
    output: Output,
    // From one slot of a tile to its next.
    slot_stride: u32,
    tile_rows: u32,
    kv_heads: u32,
    flips: u32,
    hartley: u32,
}

// As `attend` writes them: from quantized pages, and from exact ones.
@group(0) @binding(2) var<storage, read> cold_partials: array<vec4f>;
@group(0) @binding(3) var<storage, read> exact_partials: array<vec4f>;

const OUTPUT_BINDING = 4u;
const COLUMNS = DIM / 4u;
const THREADS = COLUMNS * TEAMS;

alias WorkItem = f32;
alias WorkBits = f32;
var<workgroup> exchange: array<WorkBits, DIM>;
var<workgroup> team_sums: array<vec4f, THREADS>;
var<workgroup> team_weights: array<vec2f, TEAMS>;

struct Slots {
    is_cold: bool,
    count: u32,
    // In records: the row's first, and the step to its next.
    first: u32,
    stride: u32,
}

fn partial(slots: Slots, slot: u32, at: u32) -> vec4f {
    let record = slots.first + min(slot, slots.count - 1u) * slots.stride;
    if slots.is_cold {
        return cold_partials[record * (1u + (max(STAGES, 1u) + u32(HAS_BASIS)) * COLUMNS) + at];
    }
    return exact_partials[record * (1u + COLUMNS) + at];
}

// Four slots at a time, so that their loads are in flight together.
fn gather(slots: Slots, team: u32, column: u32) -> RowSum {
    var sum = RowSum(LOWEST, 0.0, vec4f());
    for (var first = team; first < slots.count; first += 4u * TEAMS) {
        let four = first + vec4(0u, 1u, 2u, 3u) * TEAMS;
        let heads = transpose(mat4x2(partial(slots, four.x, 0u).xy, partial(slots, four.y, 0u).xy,
                                     partial(slots, four.z, 0u).xy, partial(slots, four.w, 0u).xy));
        let values = mat4x4(partial(slots, four.x, 1u + column), partial(slots, four.y, 1u + column),
                            partial(slots, four.z, 1u + column), partial(slots, four.w, 1u + column));
        let top = max(sum.top, max(max(heads[0].x, heads[0].y), max(heads[0].z, heads[0].w)));
        let keep = exp2(sum.top - top);
        let weights = select(vec4f(), exp2(heads[0] - top), four < vec4(slots.count));
        sum = RowSum(top, sum.total * keep + dot(heads[1], weights), sum.values * keep + values * weights);
    }
    return sum;
}

// Adds the teams' values to `work`.
fn add_to_work(thread: u32, values: vec4f) {
    team_sums[thread] = values;
    workgroupBarrier();
    for (var j = thread; j < DIM; j += THREADS) {
        var sum = work(j);
        for (var team = 0u; team < TEAMS; team++) {
            sum += team_sums[team * COLUMNS + j / 4u][j % 4u];
        }
        set_work(j, sum);
    }
    workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let kv_head = workgroup.x;
    let tile_index = workgroup.y / params.tile_rows;
    let row = workgroup.y % params.tile_rows;
    let tile = tables[params.output.tiles + 2u * tile_index];
    if row >= tile.z {
        return;
    }
    let team = thread / COLUMNS;
    let column = thread % COLUMNS;
    if STAGES > 0u {
        load_flips(thread);
    }

    let first_slots = tables[params.output.tiles + 2u * tile_index + 1u].z;
    let first = (vec2(first_slots & 0xffffu, first_slots >> 16u) * params.kv_heads + kv_head) * params.tile_rows + row;
    let stride = params.slot_stride * params.kv_heads * params.tile_rows;
    let cold_slots = Slots(true, tile.w & 0xffffu, first.x, stride);
    let exact = gather(Slots(false, tile.w >> 16u, first.y, stride), team, column);
    let cold = gather(cold_slots, team, column);
    let own_top = max(exact.top, cold.top);
    if column == 0u {
        team_weights[team] = vec2(own_top, exact.total * exp2(exact.top - own_top) + cold.total * exp2(cold.top - own_top));
    }
    for (var j = thread; j < DIM; j += THREADS) {
        set_work(j, 0.0);  // wgpu-native does not clear workgroup memory.
    }
    workgroupBarrier();

    var top = LOWEST;
    for (var t = 0u; t < TEAMS; t++) {
        top = max(top, team_weights[t].x);
    }
    var total = 0.0;
    for (var t = 0u; t < TEAMS; t++) {
        total += team_weights[t].y * exp2(team_weights[t].x - top);
    }

    if STAGES == 2u {
        add_to_work(thread, gather(cold_slots, team, COLUMNS + column).values * exp2(cold.top - top));
        rotate_back(thread, 1u);
    }
    add_to_work(thread, cold.values * exp2(cold.top - top));
    if STAGES > 0u {
        rotate_back(thread, 0u);
    }
    var unrotated = exact.values * exp2(exact.top - top);
    if HAS_BASIS {
        unrotated += gather(cold_slots, team, COLUMNS + column).values * exp2(cold.top - top);
    }
    add_to_work(thread, unrotated);

    if team == 0u {
        let values = vec4(work(4u * column), work(4u * column + 1u), work(4u * column + 2u), work(4u * column + 3u));
        write_output(tile_index, kv_head, row, column, RowSum(top, total, values));
    }
}
