#include "program.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace simulator {
namespace {

using Text = std::string_view;

std::vector<Text> split(Text text, Text separators) {
  std::vector<Text> parts;
  for (size_t begin; (begin = text.find_first_not_of(separators)) != text.npos;) {
    text.remove_prefix(begin);
    parts.push_back(text.substr(0, text.find_first_of(separators)));
    text.remove_prefix(parts.back().size());
  }
  return parts;
}

uint64_t number(Text text) {
  const bool is_float = text.starts_with("0f") || text.starts_with("0d");
  return std::strtoull(std::string(text.substr(is_float ? 2 : 0)).c_str(), nullptr, is_float ? 16 : 0);
}

size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// Such as `.shared .align 4 .b8 name[64]` or `.param .u32 name`.
struct Variable {
  explicit Variable(Text declaration) {
    const std::vector<Text> words = split(declaration, " \t\n[]");
    const auto named = std::ranges::find_if(words, [](Text word) { return word[0] != '.' && !std::isdigit(word[0]); });
    name = *named;
    alignment = bytes = number(named[-1].substr(2)) / 8;
    if (named + 1 != words.end()) bytes *= number(named[1]);
    if (const auto align = std::ranges::find(words, ".align"); align != words.end()) alignment = number(align[1]);
  }

  // Takes its place at the end of a space of `size` bytes.
  size_t append_to(size_t& size) const {
    const size_t offset = round_up(size, alignment);
    size = offset + bytes;
    return offset;
  }

  Text name;
  size_t bytes, alignment;
};

class Parser {
 public:
  explicit Parser(Program& program) : program_(program) {}

  // Inline assembly may use a label again in each of its scopes.
  int slot(Text name) {
    const bool is_scoped_label = name.size() > 2 && std::isupper(name[0]) && std::isupper(name[1]);
    const std::string key = std::string(name) + (is_scoped_label ? std::to_string(scopes_) : "");
    return program_.registers.emplace(key, program_.registers.size()).first->second;
  }

  void define(Text name, uint64_t value) { program_.constants[slot(name)] = value; }

  void statement(Text text) {
    while (!text.empty()) {
      const Text word = text.substr(0, text.find_first_of(" \t\n."));
      const bool is_label = text[0] != '{' && text[0] != '}' && word.ends_with(':');
      if (!is_label && !std::strchr(" \t\n{}", text[0])) break;
      if (is_label) define(word.substr(0, word.size() - 1), program_.instructions.size());
      scopes_ += text[0] == '{';
      text.remove_prefix(is_label ? word.size() : 1);
    }
    if (text.starts_with(".shared") || text.starts_with(".local")) {
      const Variable variable(text);
      define(variable.name, variable.append_to(text[1] == 's' ? program_.shared_bytes : program_.local_bytes));
    } else if (!text.empty() && text[0] != '.') {
      program_.instructions.push_back(instruction(text));
    }
  }

 private:
  Instruction instruction(Text text) {
    Instruction parsed{.text = text};
    auto pop_word = [&] {
      const Text word = split(text, " \t\n")[0];
      text.remove_prefix(word.data() + word.size() - text.data());
      return word;
    };
    if (text[0] == '@') {
      const Text guard = pop_word();
      parsed.guard_is_negated = guard[1] == '!';
      parsed.guard = slot(guard.substr(1 + parsed.guard_is_negated));
    }
    parsed.words = split(pop_word(), ".");
    if (const size_t first = text.find_first_not_of(" \t\n"); first != text.npos && text[first] == '{') {
      parsed.first_list = split(text.substr(first, text.find('}') - first), ",").size();
    }
    int addresses = 0;
    for (Text operand : split(text, " \t\n,{}|]")) {
      if (operand[0] == '[') {
        const std::vector<Text> parts = split(operand, "[+]");
        operand = parts[0];
        parsed.offset = parts.size() > 1 ? number(parts[1]) : 0;
        if (addresses++ == 0) parsed.first_offset = parsed.offset;
      }
      if (operand[0] == '-' || std::isdigit(operand[0])) define(operand, number(operand));
      parsed.operands.push_back(slot(operand));
    }
    return parsed;
  }

  Program& program_;
  int scopes_ = 0;
};

}  // namespace

bool Instruction::has(Text word) const { return std::ranges::find(words, word) != words.end(); }

Program::Program(Text module, size_t begin) {
  size_t end = module.find('{', begin);
  for (int depth = 1; depth > 0;) depth += module[end = module.find_first_of("{}", end + 1)] == '{' ? 1 : -1;
  const Text entry = module.substr(begin, end - begin);
  Parser parser(*this);
  const size_t open = entry.find('('), close = entry.find(')'), body = entry.find('{');
  for (Text declaration : split(entry.substr(open + 1, close - open - 1), ",")) {
    const Variable variable(declaration);
    parameters.push_back({variable.append_to(parameter_bytes), variable.bytes});
    parser.define(variable.name, parameters.back().offset);
  }
  if (const size_t bound = entry.find(".maxntid "); bound < body) max_threads = number(entry.substr(bound + 9, 5));
  if (const size_t size = entry.find(".reqnctapercluster "); size < body)
    cluster_size = number(entry.substr(size + 19, 2));
  for (Text statement : split(entry.substr(body), ";")) parser.statement(statement);

  for (size_t at = 0; (at = module.find(".extern .shared", at + 1)) != module.npos;) {
    const Variable variable(module.substr(at, module.find(';', at) - at));
    dynamic_shared_offset = round_up(shared_bytes, variable.alignment);
    parser.define(variable.name, dynamic_shared_offset);
  }
  for (Instruction& instruction : instructions) {
    decode(instruction);
    if (instruction.flow == Instruction::kBranch) instruction.target = constants.at(instruction.operands[0]);
  }
}

}  // namespace simulator
