// A sequence in which the turns of a loop are stored as a count. Its elements come as values, so their types delete
// operator&: pin() gives an address that lasts.
#pragma once

#include <algorithm>
#include <iterator>
#include <map>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "analyzer/model/counters.h"

namespace gradblame {

template <class Element>
class Folded {
 public:
  class Iterator;

  // The `period` elements before it come `turns` times more. Each time they gain what they did on those before them.
  struct Repeat {
    size_t first, stored_before, period, turns;

    size_t end() const { return first + period * turns; }
  };

  size_t size() const { return stored_.size() + unstored_; }
  bool empty() const { return stored_.empty(); }
  Iterator begin() const { return {this, 0}; }
  Iterator end() const { return {this, size()}; }
  Iterator from(size_t index) const { return {this, index}; }
  auto rbegin() const { return std::make_reverse_iterator(end()); }
  auto rend() const { return std::make_reverse_iterator(begin()); }
  Element front() const { return stored_.front(); }
  Element back() const { return (*this)[size() - 1]; }
  Element at(size_t index) const {
    return index < size() ? (*this)[index] : throw std::out_of_range("no such element");
  }

  Element operator[](size_t index) const {
    const Repeat* repeat = repeat_before(index);
    if (repeat == nullptr || index >= repeat->end()) return stored_[stored_place(index, repeat)];
    const size_t place = repeat->stored_before - repeat->period + (index - repeat->first) % repeat->period;
    Element element = stored_[place];
    advance(element, stored_[place - repeat->period], stored_[place], (index - repeat->first) / repeat->period + 1);
    return element;
  }

  const Element* pin(size_t index) const {
    if (repeat_at(index) == nullptr) return std::addressof(stored_[stored_place(index, repeat_before(index))]);
    return std::addressof(pinned_.try_emplace(index, (*this)[index]).first->second);
  }

  // In order. Each other element is like an earlier one of these but for its counters, so a search that reads no
  // counter finds the same first match here.
  const std::vector<Element>& representatives() const { return stored_; }

  const Repeat* repeat_at(size_t index) const {
    const Repeat* repeat = repeat_before(index);
    return repeat != nullptr && index < repeat->end() ? repeat : nullptr;
  }

  // Calls `visit` with the index of each representative and with that, and `pass` with each repeat between them.
  template <class Visit, class Pass>
  void visit_representatives(Visit visit, Pass pass) const {
    auto repeat = repeats_.begin();
    for (size_t place = 0, index = 0; place < stored_.size(); ++place) {
      visit(index++, stored_[place]);
      if (repeat == repeats_.end() || repeat->stored_before != place + 1) continue;
      index = repeat->end();
      pass(*repeat++);
    }
  }

  void push_back(const Element& element) { stored_.push_back(element); }
  void shrink_to_fit() { stored_.shrink_to_fit(); }

  // Repeats that rest on the element are written out first.
  Element& edit(size_t index) {
    while (!repeats_.empty() && index < repeats_.back().end()) unfold_last();
    oldest_edited_ = std::min(oldest_edited_, index);
    return stored_[index - unstored_];
  }

  // The change must leave steady what was.
  template <class Change>
  void change_all(Change change) {
    std::ranges::for_each(stored_, change);
  }

  size_t take_oldest_edited() { return std::exchange(oldest_edited_, SIZE_MAX); }

  // Since the last repeat.
  std::span<Element> last_stored() {
    return std::span(stored_).subspan(repeats_.empty() ? 0 : repeats_.back().stored_before);
  }

  // Inserts a repeat before the last `later` elements. Those and two periods before them must be among last_stored().
  void repeat(size_t period, size_t turns, size_t later) {
    if (period == 0) return;
    repeats_.push_back({size() - later, stored_.size() - later, period, turns});
    unstored_ += period * turns;
  }

  class Iterator {
   public:
    struct Arrow {
      Element element;
      const Element* operator->() const { return std::addressof(element); }
    };
    using iterator_category = std::random_access_iterator_tag;
    using value_type = Element;
    using difference_type = ptrdiff_t;
    using pointer = Arrow;
    using reference = Element;

    Iterator() = default;
    Iterator(const Folded* sequence, size_t index) : sequence_(sequence), index_(index) {}

    size_t index() const { return index_; }
    Element operator*() const { return (*sequence_)[index_]; }
    const Element* pin() const { return sequence_->pin(index_); }
    Arrow operator->() const { return {**this}; }
    Element operator[](ptrdiff_t count) const { return *(*this + count); }
    Iterator& operator+=(ptrdiff_t count) {
      index_ += static_cast<size_t>(count);
      return *this;
    }
    Iterator& operator-=(ptrdiff_t count) { return *this += -count; }
    Iterator& operator++() { return *this += 1; }
    Iterator& operator--() { return *this -= 1; }
    Iterator operator++(int) { return std::exchange(*this, *this + 1); }
    Iterator operator--(int) { return std::exchange(*this, *this - 1); }
    friend Iterator operator+(Iterator at, ptrdiff_t count) { return at += count; }
    friend Iterator operator+(ptrdiff_t count, Iterator at) { return at += count; }
    friend Iterator operator-(Iterator at, ptrdiff_t count) { return at -= count; }
    friend ptrdiff_t operator-(Iterator one, Iterator other) {
      return static_cast<ptrdiff_t>(one.index_ - other.index_);
    }
    auto operator<=>(const Iterator&) const = default;

   private:
    const Folded* sequence_ = nullptr;
    size_t index_ = 0;
  };

  struct Range {
    Iterator first, last;

    Iterator begin() const { return first; }
    Iterator end() const { return last; }
    bool empty() const { return first == last; }
  };

 private:
  // The last that begins by then.
  const Repeat* repeat_before(size_t index) const {
    if (repeats_.empty() || index < repeats_[0].first) return nullptr;
    const auto is_at = [&](size_t place) {
      return place < repeats_.size() && repeats_[place].first <= index &&
             (place + 1 == repeats_.size() || index < repeats_[place + 1].first);
    };
    if (!is_at(last_found_))
      last_found_ =
          static_cast<size_t>(std::ranges::upper_bound(repeats_, index, {}, &Repeat::first) - repeats_.begin()) - 1;
    return &repeats_[last_found_];
  }

  static size_t stored_place(size_t index, const Repeat* before) {
    return before == nullptr ? index : before->stored_before + (index - before->end());
  }

  void unfold_last() {
    const Repeat last = repeats_.back();
    const std::vector<Element> elements(Iterator(this, last.first), Iterator(this, last.end()));
    stored_.insert(stored_.begin() + static_cast<ptrdiff_t>(last.stored_before), elements.begin(), elements.end());
    unstored_ -= elements.size();
    repeats_.pop_back();
  }

  std::vector<Element> stored_;
  std::vector<Repeat> repeats_;
  size_t unstored_ = 0, oldest_edited_ = SIZE_MAX;
  mutable std::map<size_t, Element> pinned_;
  mutable size_t last_found_ = 0;  // Most reading is in order.
};

}  // namespace gradblame
