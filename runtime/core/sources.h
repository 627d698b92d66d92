// Embeds the source that analysis needs, so that a trace reads the same on any machine: the lines that ran an op with
// their literals masked, and of the lines around them only the structure.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/core/python_outline.h"
#include "runtime/core/session.h"

namespace gradblame::runtime {

class Sources {
 public:
  // The text that some code was compiled from. A file that is saved during the run has several, each with its own id.
  class Version {
   public:
    Version(std::string path, trace::StringId id) : path_(std::move(path)), id_(id) {}

    trace::StringId id() const { return id_; }
    // Where no op ran, as at a branch, not even a dictionary's keys are kept.
    void embed(Session& session, const trace::Frame& frame, bool ran_op);

   private:
    friend class Sources;
    enum class Detail : uint8_t { Absent, Indent, Bare, WithKeys, Masked };

    void set_text(Session& session, std::shared_ptr<const PythonOutline> outline);
    void embed_sources_of_rank(Session& session);
    void embed_statement(Session& session, size_t index, Detail detail);
    void embed_line(Session& session, size_t line, Detail detail);

    std::string path_;
    trace::StringId id_;
    std::shared_ptr<const PythonOutline> outline_;
    std::vector<std::pair<trace::Frame, bool>> waiting_;          // For the text.
    std::vector<Detail> embedded_;                                // By line.
    std::map<std::pair<size_t, Detail>, size_t> next_statement_;  // By function.
  };

  // A file whose text only Python can supply.
  struct Request {
    std::string path;
    bool is_on_disk;           // Then it was saved after the process began. Otherwise it may be a notebook's cell.
    std::string earlier_text;  // From before that, if it was read.
  };

  // `fingerprint` is equal for code that is compiled from the same text.
  Version& version_for(Session& session, const std::string& path, const std::string& fingerprint);

  std::vector<Request> requests() const;
  // With `fingerprints`, those of the code that the text compiles to, it is used only for that code.
  void offer(Session& session, const std::string& path, std::string_view text,
             const std::optional<std::set<std::string>>& fingerprints);
  void close_requests(Session& session);

 private:
  struct File {
    Version* original = nullptr;
    std::map<std::string, Version*> saved_since;  // By fingerprint.
    std::map<std::string, std::shared_ptr<const PythonOutline>> offered;
  };

  std::list<Version> versions_;
  std::map<std::string, File> files_;
  std::map<std::string, bool> requested_;  // By path, whether it is on disk.
};

}  // namespace gradblame::runtime
