// What every kernel shares: its arguments, and the element types.

const PAGE_TOKENS = 64u;
const LOG2_E = 1.4426950409;
// Stands for -inf, which WGSL lets a compiler assume away.
const LOWEST = -1e30;
const NEGATIVE_INFINITY = 0xff800000u;
// NaN in f32, and twice in f16 or bf16.
const NAN_WORD = 0x7fc07fc0u;
// In place of a table or a stride that is not there.
const NONE = 0xffffffffu;

// What a tile of attention may get in place of a result.
const BLANK_ZEROS = 1u;
const BLANK_NAN = 2u;

// As `longfold::DType`.
const F32 = 0u;
const F16 = 1u;
const BF16 = 2u;
const I8 = 3u;
const BOOL = 4u;

@group(0) @binding(0) var<uniform> params: Params;
// Lists that the host or an earlier shader made for this dispatch; `params` says where each begins.
@group(0) @binding(1) var<storage, read> tables: array<vec4u>;

// Indexing a vector by a variable would branch.
fn pick(words: vec4u, index: u32) -> u32 {
    let pair = select(words.xy, words.zw, index >= 2u);
    return select(pair.x, pair.y, index % 2u == 1u);
}

fn table_word(start: u32, index: u32) -> u32 {
    return tables[start + index / 4u][index % 4u];
}

fn table_float(start: u32, index: u32, otherwise: f32) -> f32 {
    if start == NONE {
        return otherwise;
    }
    return bitcast<f32>(table_word(start, index));
}

fn elements_per_word(dtype: u32) -> u32 {
    return select(select(2u, 4u, dtype >= I8), 1u, dtype == F32);
}

fn unpack_pair(dtype: u32, word: u32) -> vec2f {
    if dtype == F16 {
        return unpack2x16float(word);
    }
    return bitcast<vec2f>(vec2(word << 16u, word & 0xffff0000u));
}

fn unpack_four(dtype: u32, words: vec2u) -> vec4f {
    return vec4(unpack_pair(dtype, words.x), unpack_pair(dtype, words.y));
}

// Element `index` of an array, from the word that holds it.
fn unpack_element(dtype: u32, word: u32, index: u32) -> f32 {
    if dtype == F32 {
        return bitcast<f32>(word);
    }
    if dtype >= I8 {
        return f32(unpack4xI8(word >> (8u * (index % 4u))).x);
    }
    return unpack_pair(dtype, word >> (16u * (index % 2u))).x;
}

fn is_finite(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7f800000u) != 0x7f800000u;
}

// To nearest, ties to even. `pack2x16float` alone may round toward zero.
fn round_to(dtype: u32, x: f32) -> f32 {
    if dtype == F32 {
        return x;
    }
    let dropped = select(16u, 13u, dtype == F16);
    let bits = bitcast<u32>(x);
    let normal = bitcast<f32>(((bits + (1u << (dropped - 1u)) - 1u + ((bits >> dropped) & 1u)) >> dropped) << dropped);
    let rounded = select(normal, round(x * 0x1p24f) * 0x1p-24f, dtype == F16 && abs(x) < 0x1p-14f);
    return select(x, rounded, is_finite(x));
}

fn pack_pair(dtype: u32, pair: vec2f) -> u32 {
    let rounded = vec2(round_to(dtype, pair.x), round_to(dtype, pair.y));
    if dtype == F16 {
        return pack2x16float(rounded);
    }
    let bits = bitcast<vec2u>(rounded);
    return (bits.x >> 16u) | (bits.y & 0xffff0000u);
}

// Two words in 16 bits, and four in f32.
fn pack_four(dtype: u32, elements: vec4f) -> vec4u {
    if dtype == F32 {
        return bitcast<vec4u>(elements);
    }
    return vec4(pack_pair(dtype, elements.xy), pack_pair(dtype, elements.zw), 0u, 0u);
}
