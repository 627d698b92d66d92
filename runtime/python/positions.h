// Where in its source an instruction lies.
#pragma once

#include "runtime/python/interpreter.h"

#include <algorithm>
#include <vector>

namespace gradblame::runtime::python {

// CPython searches its table from the start for each instruction, which is quadratic in a long function. This reads
// the table once, as far as it is needed, and keeps some places to go on from.
class Positions {
 public:
  // Lines and columns only.
  trace::Frame of(PyCodeObject* code, int offset) {
    const Entry entry = entry_at(code, offset);
    const auto natural = [](int number) { return static_cast<uint32_t>(number > 0 ? number : 0); };
    return {.line = natural(entry.line > 0 ? entry.line : code->co_firstlineno),
            .end_line = natural(entry.end_line),
            .column = natural(entry.column + 1),
            .end_column = natural(entry.end_column + 1),
            .function_line = natural(code->co_firstlineno)};
  }

 private:
  struct Entry {
    int line = -1, end_line = -1, column = -1, end_column = -1;
  };

#if PY_VERSION_HEX < 0x030B0000
  static Entry entry_at(PyCodeObject* code, int offset) {
    const int line = PyCode_Addr2Line(code, offset);
    return {line, line};
  }
#else
  static constexpr size_t kBytesBetweenMarks = 256;
  static constexpr int kBytesPerInstruction = 2;

  // The location table of CPython 3.11 and later, as its InternalDocs/code_objects.md describes it.
  struct Cursor {
    enum Form : uint8_t { kOneLine = 10, kNoColumns = 13, kLong = 14, kNoLocation = 15 };

    size_t at = 0;
    int offset = 0, line = 0;

    int byte(std::string_view table) { return at < table.size() ? static_cast<uint8_t>(table[at++]) : 0; }

    int number(std::string_view table) {
      int value = 0;
      for (int shift = 0, part = 64; (part & 64) != 0 && shift < 30; shift += 6) {
        part = byte(table);
        value |= (part & 63) << shift;
      }
      return value;
    }

    Entry next(std::string_view table) {
      const int head = byte(table), form = (head >> 3) & 15;
      offset += ((head & 7) + 1) * kBytesPerInstruction;
      if (form == kNoLocation) return {};
      if (form < kOneLine) {
        const int columns = byte(table), column = form * 8 + ((columns >> 4) & 7);
        return {line, line, column, column + (columns & 15)};
      }
      if (form < kNoColumns) {
        line += form - kOneLine;
        return {line, line, byte(table), byte(table)};
      }
      const int distance = number(table);
      line += (distance & 1) != 0 ? -(distance >> 1) : distance >> 1;
      if (form == kNoColumns) return {line, line};
      return {line, line + number(table), number(table) - 1, number(table) - 1};
    }
  };

  Entry entry_at(PyCodeObject* code, int offset) {
    const std::string_view table = line_table_of(code);
    if (marks_.empty()) marks_.push_back({.line = code->co_firstlineno});
    if (offset < 0) return {code->co_firstlineno, code->co_firstlineno, 0, 0};
    for (Cursor cursor = std::ranges::upper_bound(marks_, offset, {}, &Cursor::offset)[-1]; cursor.at < table.size();) {
      const Entry entry = cursor.next(table);
      if (cursor.at >= marks_.back().at + kBytesBetweenMarks) marks_.push_back(cursor);
      if (cursor.offset > offset) return entry;
    }
    return {};
  }

  std::vector<Cursor> marks_;
#endif
};

}  // namespace gradblame::runtime::python
