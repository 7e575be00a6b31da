// Four rows of digits times four columns of a page in `core::QuadLayout`. Keys and values share this: a column is a
// token of the one, and a dimension of the other.

struct Products {
    high: array<vec4i, 4>,
    low: array<vec4i, 4>,
}

// What a thread loads at once: eight slices of four columns, in as many vec4 as a code has bits, or four slices of
// bytes. Three bits are two rows of low bits and one of high. Each group is loaded during the products of the last.
//
// No loop may index a group. The bound that a browser adds to a loop keeps it from being unrolled, and NVIDIA's
// compiler then moves every group of the shader from registers to memory.
alias Group = array<vec4u, 4>;

fn group_slices(bits: u32) -> u32 {
    return select(8u, 4u, bits == 8u);
}

// Whether each row serves one quarter of a group. The next group's row can then take its registers at once. The last
// group is loaded twice, since a load under a condition would need registers of its own.
fn reloads_by_rows(bits: u32) -> bool {
    return bits >= 4u;
}

// Of the plane of low bits.
fn group_rows(bits: u32) -> u32 {
    return select(min(bits, 4u), 2u, bits == 3u);
}

struct Grid {
    bits: u32,
    is_uniform: bool,
    // Where its part of `level_pairs` begins.
    table: u32,
}

// For two codes of a Lloyd-Max grid side by side, the two bytes of their levels less 128: the keys', then the values'.
var<workgroup> level_pairs: array<u32, max(KEY_LEVEL_PAIRS + VALUE_LEVEL_PAIRS, 1u)>;

fn load_level_pairs(thread: u32, grid: Grid, all_levels: array<u32, 16>) {
    var levels = all_levels;
    for (var i = thread; i < 1u << (2u * grid.bits) && !grid.is_uniform; i += THREADS) {
        level_pairs[grid.table + i] = (levels[i % (1u << grid.bits)] | (levels[i >> grid.bits] << 8u)) ^ 0x8080u;
    }
}

fn look_up_levels(grid: Grid, codes: u32) -> u32 {
    let pairs = codes + (codes >> (8u - grid.bits));
    let mask = (1u << (2u * grid.bits)) - 1u;
    return level_pairs[grid.table + (pairs & mask)] + (level_pairs[grid.table + ((pairs >> 16u) & mask)] << 16u);
}

// What `slice_levels` gives for the grid's centre.
fn signed_centre(grid: Grid) -> f32 {
    return select(-0.5, f32((1u << grid.bits) - 1u) / 2.0, grid.is_uniform && grid.bits < 8u);
}

// One slice of a group, as signed bytes.
fn slice_levels(grid: Grid, group: ptr<function, Group>, slice: u32) -> vec4u {
    if grid.bits == 8u {
        return (*group)[slice % 4u] ^ vec4(0x80808080u);
    }
    let width = group_rows(grid.bits);
    var codes = ((*group)[slice * width / 8u % 4u] >> vec4(slice * width % 8u)) & vec4(0x01010101u * ((1u << width) - 1u));
    if grid.bits == 3u {
        codes |= (((*group)[2] >> vec4(slice)) & vec4(0x01010101u)) << vec4(2u);
    }
    if grid.is_uniform {
        return codes;
    }
    return vec4(look_up_levels(grid, codes.x), look_up_levels(grid, codes.y),
                look_up_levels(grid, codes.z), look_up_levels(grid, codes.w));
}

fn add_products(products: ptr<function, Products>, digits: Digits, levels: vec4u) {
    (*products).high[0] += dot_rows(digits.high, levels.x);
    (*products).high[1] += dot_rows(digits.high, levels.y);
    (*products).high[2] += dot_rows(digits.high, levels.z);
    (*products).high[3] += dot_rows(digits.high, levels.w);
    (*products).low[0] += dot_rows(digits.low, levels.x);
    (*products).low[1] += dot_rows(digits.low, levels.y);
    (*products).low[2] += dot_rows(digits.low, levels.z);
    (*products).low[3] += dot_rows(digits.low, levels.w);
}

// Up to 512 terms fit one i32.
fn join_digits(high: vec4i, low: vec4i, terms: u32) -> vec4f {
    if terms <= 512u {
        return vec4f(256 * high + low);
    }
    return 256.0 * vec4f(high) + vec4f(low);
}

fn to_floats(products: Products, terms: u32) -> mat4x4f {
    return mat4x4(join_digits(products.high[0], products.low[0], terms),
                  join_digits(products.high[1], products.low[1], terms),
                  join_digits(products.high[2], products.low[2], terms),
                  join_digits(products.high[3], products.low[3], terms));
}

// The bf16 scales of tokens 4 * quad to 4 * quad + 3, from the vec4 that holds them.
fn unpack_scales(eight: vec4u, quad: u32) -> vec4f {
    return unpack_four(BF16, select(eight.xy, eight.zw, quad % 2u == 1u));
}
