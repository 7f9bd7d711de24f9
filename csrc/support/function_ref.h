// A borrowed callable. Unlike std::function it never allocates, so steps can use it freely.
#pragma once

namespace moe {

template <class Signature>
class FunctionRef;

template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  template <class Callable>
  FunctionRef(const Callable& callable)  // NOLINT(google-explicit-constructor)
      : target_(&callable), call_([](const void* target, Arguments... arguments) -> Result {
          return (*static_cast<const Callable*>(target))(arguments...);
        }) {}

  Result operator()(Arguments... arguments) const { return call_(target_, arguments...); }

 private:
  const void* target_;
  Result (*call_)(const void*, Arguments...);
};

}  // namespace moe
