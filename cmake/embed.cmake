# Writes OUTPUT, which defines embedded_files() with the text of each of FILES, by its path below ROOT.
set(entries "")
foreach(file IN LISTS FILES)
  file(READ ${file} text)
  file(RELATIVE_PATH name ${ROOT} ${file})
  string(APPEND entries "      {\"${name}\", R\"gradblame(${text})gradblame\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"viz/embedded.h\"

const gradblame::EmbeddedFiles& gradblame::embedded_files() {
  static const EmbeddedFiles files = {
${entries}  };
  return files;
}
")
