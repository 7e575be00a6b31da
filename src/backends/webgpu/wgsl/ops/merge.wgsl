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
// Of each team: its top and its total, and under that top its sums that are rotated and those that are not.
var<workgroup> team_weights: array<vec2f, TEAMS>;
var<workgroup> rotated_sums: array<vec4f, THREADS>;
var<workgroup> plain_sums: array<vec4f, THREADS>;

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

// Of the slots `first`, `first` + TEAMS and so on, some of which may lie past the last.
struct FourSlots {
    is_there: vec4<bool>,
    // Column i is slot i's (top, total), and its values.
    heads: mat4x2f,
    values: mat4x4f,
}

fn load_four(slots: Slots, first: u32, column: u32) -> FourSlots {
    let at = first + vec4(0u, 1u, 2u, 3u) * TEAMS;
    var four = FourSlots(at < vec4(slots.count), mat4x2f(), mat4x4f());
    if first < slots.count {
        four.heads = mat4x2(partial(slots, at.x, 0u).xy, partial(slots, at.y, 0u).xy, partial(slots, at.z, 0u).xy,
                            partial(slots, at.w, 0u).xy);
        four.values = mat4x4(partial(slots, at.x, 1u + column), partial(slots, at.y, 1u + column),
                             partial(slots, at.z, 1u + column), partial(slots, at.w, 1u + column));
    }
    return four;
}

fn add_four(sum: RowSum, four: FourSlots) -> RowSum {
    let heads = transpose(four.heads);
    let tops = select(vec4(LOWEST), heads[0], four.is_there);
    let top = max(sum.top, max(max(tops.x, tops.y), max(tops.z, tops.w)));
    let keep = exp2(sum.top - top);
    let weights = select(vec4f(), exp2(tops - top), four.is_there);
    return RowSum(top, sum.total * keep + dot(heads[1], weights), sum.values * keep + four.values * weights);
}

// The sums over a team's slots of two kinds. The time is that of waiting for memory, so eight slots of the kind that
// has `many` and four of the other are loaded before any is used. For decode, that is all of them.
fn gather(many: Slots, few: Slots, team: u32, column: u32) -> array<RowSum, 2> {
    var sums = array(RowSum(LOWEST, 0.0, vec4f()), RowSum(LOWEST, 0.0, vec4f()));
    for (var done = 0u; team + 2u * done < many.count || team + done < few.count; done += 4u * TEAMS) {
        let first = load_four(many, team + 2u * done, column);
        let second = load_four(many, team + 2u * done + 4u * TEAMS, column);
        let other = load_four(few, team + done, column);
        sums[0] = add_four(add_four(sums[0], first), second);
        sums[1] = add_four(sums[1], other);
    }
    return sums;
}

// The values of the second stage, or of the rows of a basis, under `top`.
fn second_sum(cold: Slots, team: u32, column: u32, top: f32) -> vec4f {
    let sum = gather(cold, Slots(), team, COLUMNS + column)[0];
    return sum.values * exp2(sum.top - top);
}

// After a barrier. Joins what the teams have published for a column.
fn join_teams(column: u32, is_rotated: bool) -> RowSum {
    var sum = RowSum(LOWEST, 0.0, vec4f());
    for (var team = 0u; team < TEAMS; team++) {
        sum.top = max(sum.top, team_weights[team].x);
    }
    for (var team = 0u; team < TEAMS; team++) {
        let gain = exp2(team_weights[team].x - sum.top);
        let at = team * COLUMNS + column;
        sum.total += team_weights[team].y * gain;
        sum.values += select(plain_sums[at], rotated_sums[at], is_rotated) * gain;
    }
    return sum;
}

fn work_column(column: u32) -> vec4f {
    return vec4(work(4u * column), work(4u * column + 1u), work(4u * column + 2u), work(4u * column + 3u));
}

fn set_work_column(column: u32, values: vec4f) {
    set_work(4u * column, values.x);
    set_work(4u * column + 1u, values.y);
    set_work(4u * column + 2u, values.z);
    set_work(4u * column + 3u, values.w);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let kv_head = workgroup.x;
    let tile_index = workgroup.y / params.tile_rows;
    let row = workgroup.y % params.tile_rows;
    let tile = tables[params.output.tiles + 2u * tile_index];
    let first_slots = tables[params.output.tiles + 2u * tile_index + 1u].z;
    if STAGES > 0u {
        load_flips(thread);
    }
    if row >= tile.z {
        return;
    }
    let team = thread / COLUMNS;
    let column = thread % COLUMNS;
    let first = (vec2(first_slots & 0xffffu, first_slots >> 16u) * params.kv_heads + kv_head) * params.tile_rows + row;
    let stride = params.slot_stride * params.kv_heads * params.tile_rows;
    let cold_slots = Slots(true, tile.w & 0xffffu, first.x, stride);
    let exact_slots = Slots(false, tile.w >> 16u, first.y, stride);

    var cold = RowSum(LOWEST, 0.0, vec4f());
    var exact = cold;
    if STAGES > 0u {
        let sums = gather(cold_slots, exact_slots, team, column);
        cold = sums[0];
        exact = sums[1];
    } else {
        // Pages whose keys alone are quantized are cold too.
        let sums = gather(exact_slots, cold_slots, team, column);
        exact = sums[0];
        cold = sums[1];
    }
    let top = max(exact.top, cold.top);
    let cold_gain = exp2(cold.top - top);
    let exact_gain = exp2(exact.top - top);
    if column == 0u {
        team_weights[team] = vec2(top, exact.total * exact_gain + cold.total * cold_gain);
    }
    var plain = exact.values * exact_gain;
    if HAS_BASIS {
        plain += second_sum(cold_slots, team, column, top);
    }
    plain_sums[thread] = select(plain, plain + cold.values * cold_gain, STAGES == 0u);

    var rotated = vec4f();
    if STAGES == 2u {
        rotated_sums[thread] = second_sum(cold_slots, team, column, top);
        workgroupBarrier();
        if team == 0u {
            set_work_column(column, join_teams(column, true).values);
        }
        rotate_back(thread, 1u);
        if team == 0u {
            rotated = work_column(column);
        }
    }
    rotated_sums[thread] = cold.values * cold_gain;
    workgroupBarrier();
    var sum = RowSum();
    if team == 0u {
        sum = join_teams(column, false);
        if STAGES > 0u {
            set_work_column(column, rotated + join_teams(column, true).values);
        }
    }
    if STAGES > 0u {
        rotate_back(thread, 0u);
        sum.values += work_column(column);
    }
    if team == 0u {
        write_output(tile_index, kv_head, row, column, sum);
    }
}
