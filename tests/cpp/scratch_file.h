// A file that a test may write, read and ruin.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <string>

namespace longfold::test {

class ScratchFile {
 public:
  ScratchFile() : path_(::testing::TempDir() + "longfold-" + std::to_string(std::random_device()()) + ".safetensors") {}
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile() {
    std::error_code ignored;
    std::filesystem::remove(path_, ignored);
  }

  const std::string& path() const { return path_; }
  std::string bytes() const {
    std::string found(std::filesystem::file_size(path_), '\0');
    std::ifstream(path_, std::ios::binary).read(found.data(), std::ssize(found));
    return found;
  }
  void write(const std::string& bytes) const {
    std::filesystem::remove(path_);  // Some file systems flush a file that is written over.
    std::ofstream(path_, std::ios::binary) << bytes;
  }

 private:
  std::string path_;
};

}  // namespace longfold::test
