#include "page.h"

#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace longfold::browser {
namespace {

struct Relay {
  std::FILE* calls;
  std::FILE* answers;
};

const Relay& relay() {
  static const Relay opened = [] {
    const char* socket = std::getenv("LONGFOLD_RELAY_SOCKET");
    if (socket == nullptr) throw std::runtime_error("there is no browser: run these tests with `./dev browser`");
    return Relay{fdopen(std::stoi(socket), "w"), fdopen(std::stoi(socket), "r")};
  }();
  return opened;
}

void send(const Json& call) { std::fprintf(relay().calls, "%s\n", call.dump().c_str()); }

int new_id() {
  static int last = 0;
  return ++last;
}

}  // namespace

PageObject::PageObject(const PageObject* target, std::string_view method, const Json::array_t& args) : id_(new_id()) {
  Json call{{"method", method}, {"args", args}, {"keepAs", id_}};
  if (target != nullptr) call["target"] = target->reference();
  send(call);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the relay is open, since the constructor used it.
PageObject::~PageObject() { send({{"method", "release"}, {"args", {id_}}}); }

void PageObject::call(std::string_view method, const Json::array_t& args) const {
  send({{"target", reference()}, {"method", method}, {"args", args}});
}

Json ask(std::string_view function, const Json::array_t& args) {
  send({{"method", function}, {"args", args}});
  std::fputc('\n', relay().calls);
  std::fflush(relay().calls);
  std::string answer;
  for (int c = std::fgetc(relay().answers); c != '\n'; c = std::fgetc(relay().answers)) {
    if (c == EOF) throw std::runtime_error("the browser is gone");
    answer += static_cast<char>(c);
  }
  return Json::parse(answer);
}

}  // namespace longfold::browser
