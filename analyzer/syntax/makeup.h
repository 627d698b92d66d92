// How a value is put together. An Expression says what it reads at any depth, and this says what ends up in it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace gradblame::syntax {

class Node;

struct Makeup {
  enum class Form : uint8_t {
    Other,
    LeftOut,        // Of the trace.
    Variable,       // `name`
    Member,         // Of its one part: an attribute, or an index that takes few values. `name` is empty if unknown.
    Element,        // Of its one part, under an index that may take any number of values.
    Collection,     // A tuple, list, set or dictionary that is written out.
    Comprehension,  // Its element, and then the target and the source of each loop.
    Choice,         // One of its parts.
    Operation,      // Of an operator.
    Call,           // Of `name`. The first part is the receiver, and the others are the arguments.
    Closure,        // The variables of its body, and its defaults, which have labels.
    Deletion,       // Of its parts.
  };

  Form form = Form::Other;
  std::string name{};
  std::string label{};  // Its keyword, key or position in what it is a part of; empty if that is not known.
  std::vector<Makeup> parts{};

  bool is_part() const { return form == Form::Member || form == Form::Element; }
  const Makeup& whole() const { return is_part() ? parts[0].whole() : *this; }  // `a` in `a.b[c]`.
  bool is_same_place(const Makeup& other) const;
  bool mentions(const Makeup& place) const;
};

Makeup makeup_of(const Node& node);

}  // namespace gradblame::syntax
