// What `gradblame diff --values` prints.
#pragma once

#include "analyzer/compare/value_comparison.h"
#include "viz/screen.h"

namespace gradblame {

std::string render_text(const ValueComparison& comparison, const Screen& screen);
std::string render_json(const ValueComparison& comparison);
std::string render_markdown(const ValueComparison& comparison);
std::string render_html(const ValueComparison& comparison, const Job& first, const Job& second);

// The sentences that the formats share.
std::string headline_of(const ValueComparison& comparison);
std::string agreement_of(const ValueComparison& comparison);  // What agreed, and how closely. Empty if nothing did.
std::string label_of(const ValueDifference::Place& place);

}  // namespace gradblame
