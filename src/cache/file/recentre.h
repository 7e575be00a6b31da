// Takes the traces of truncated tokens out of what is about to be saved.
//
// A compressed token is stored as its difference from a centre: its page's mean, or a row of a basis. After a cut, a
// centre may stem from tokens that are gone. It is moved to the mean of the tokens that remain, and those are encoded
// again. To move it is not enough: the differences from a mean add up to zero, so the sum of the remaining ones would
// give away the sum of the others. The gains of a page of keys stem from the same tokens and centres, so they are
// chosen anew too.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "cache/file/page_rows.h"

namespace longfold::file {

/// For quantized keys. With a basis, none of these pages may name a stale row.
void recentre_cut_pages(PageRows& pages);

/// For a side with a basis, whose `elements` are [heads, rows, dim] in bf16. `pages` hold every token that names a row
/// for which `is_stale` is set. Such a row becomes zeros if there is none. It takes care of cut pages too.
void recentre_stale_rows(PageRows& pages, const std::vector<bool>& is_stale, std::span<std::byte> elements);

}  // namespace longfold::file
