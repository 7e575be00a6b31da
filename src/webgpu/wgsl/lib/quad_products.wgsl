// Four rows of digits times four columns of a page in `core::QuadLayout`. Keys and values share this: a column is a
// token of the one, and a dimension of the other.

struct Products {
    high: array<vec4i, 4>,
    low: array<vec4i, 4>,
}

// Eight slices of four columns: as many vec4 as a code has bits. Three bits are two rows of low bits and one of high.
alias Group = array<vec4u, 8>;

// The levels of a Lloyd-Max grid, less 128: the keys', then the values'. Sixteen words never share a memory bank.
var<workgroup> level_table: array<u32, 32>;

fn look_up_levels(table: u32, codes: u32) -> u32 {
    return level_table[table + (codes & 0xffu)] | (level_table[table + ((codes >> 8u) & 0xffu)] << 8u)
        | (level_table[table + ((codes >> 16u) & 0xffu)] << 16u) | (level_table[table + (codes >> 24u)] << 24u);
}

struct Grid {
    bits: u32,
    is_uniform: bool,
    table: u32,
}

// What `slice_levels` gives for the grid's centre.
fn signed_centre(grid: Grid) -> f32 {
    return select(-0.5, f32((1u << grid.bits) - 1u) / 2.0, grid.is_uniform && grid.bits < 8u);
}

// One slice of a group, as signed bytes.
fn slice_levels(grid: Grid, group: ptr<function, Group>, slice: u32) -> vec4u {
    if grid.bits == 8u {
        return (*group)[slice] ^ vec4(0x80808080u);
    }
    let width = select(grid.bits, 2u, grid.bits == 3u);
    var codes = ((*group)[slice * width / 8u] >> vec4(slice * width % 8u)) & vec4(0x01010101u * ((1u << width) - 1u));
    if grid.bits == 3u {
        codes |= (((*group)[2] >> vec4(slice)) & vec4(0x01010101u)) << vec4(2u);
    }
    if grid.is_uniform {
        return codes;
    }
    return vec4(look_up_levels(grid.table, codes.x), look_up_levels(grid.table, codes.y),
                look_up_levels(grid.table, codes.z), look_up_levels(grid.table, codes.w));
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
