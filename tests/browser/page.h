// Calls JavaScript in the browser's page, through relay.py. Calls wait in order until an answer is asked for.
#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace longfold::browser {

using Json = nlohmann::json;

/// Keeps a JavaScript object alive. In the arguments of a call, `reference()` stands for it.
class PageObject {
 public:
  /// The result of `target.method(...args)`, or of a function of page.js if there is no target.
  PageObject(const PageObject* target, std::string_view method, const Json::array_t& args = {});
  PageObject(const PageObject&) = delete;
  PageObject& operator=(const PageObject&) = delete;
  ~PageObject();

  Json reference() const { return {{"object", id_}}; }
  void call(std::string_view method, const Json::array_t& args = {}) const;

 private:
  int id_;
};

/// Makes the waiting calls, then returns the result of a function of page.js.
Json ask(std::string_view function, const Json::array_t& args = {});

}  // namespace longfold::browser
