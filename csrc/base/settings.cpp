#include "base/settings.h"

#include <charconv>
#include <cstdlib>
#include <filesystem>

#include "base/error.h"

namespace systolic {
namespace {

int whole_number(const char* name, int fallback, int most) {
  std::string text = environment(name);
  if (text.empty()) return fallback;
  int value = 0;
  auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (status != std::errc() || end != text.data() + text.size() || value < 1 || value > most) {
    fail(Fault::Value, "{} is '{}'. Set it to a whole number from 1 to {}, or unset it.", name, text, most);
  }
  return value;
}

// Absolute, so that a later change of the working directory does not move it.
std::string directory(std::string path) {
  if (path.starts_with("~/")) path.replace(0, 1, environment("HOME"));
  return path.empty() ? path : std::filesystem::absolute(path).string();
}

std::string cache_directory() {
  std::string chosen = environment("SYSTOLIC_CACHE_DIR");
  if (chosen == "off") return "";
  if (!chosen.empty()) return directory(chosen);
  if (std::string xdg = environment("XDG_CACHE_HOME"); xdg.starts_with('/')) return xdg + "/systolic";
  std::string home = environment("HOME");
  return home.empty() ? "" : home + "/.cache/systolic";
}

Settings read_settings() {
  Settings read;
  read.plugin = environment("SYSTOLIC_PLUGIN");
  read.devices = whole_number("SYSTOLIC_DEVICES", read.devices, 127);
  std::string fallback = environment("SYSTOLIC_FALLBACK");
  if (!fallback.empty() && fallback != "warn" && fallback != "error") {
    fail(Fault::Value, "SYSTOLIC_FALLBACK is '{}'. Set it to 'warn' or 'error', or unset it.", fallback);
  }
  read.fallback_is_error = fallback == "error";
  read.verify = environment("SYSTOLIC_VERIFY");
  read.dump_dir = directory(environment("SYSTOLIC_DUMP_DIR"));
  read.cache_dir = cache_directory();
  int megabytes = whole_number("SYSTOLIC_CACHE_MB", static_cast<int>(read.cache_bytes >> 20), 1 << 30);
  read.cache_bytes = static_cast<uint64_t>(megabytes) << 20;
  read.cache_programs = whole_number("SYSTOLIC_CACHE_PROGRAMS", read.cache_programs, 1 << 20);
  return read;
}

}  // namespace

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

const Settings& settings() {
  static const Settings& read = *new Settings(read_settings());
  return read;
}

}  // namespace systolic
