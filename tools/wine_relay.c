/* A Windows program that runs Linux's zig with its own arguments, as zig.exe cannot lock files
 * under wine. The build defines ZIG as a string of shell words: the program, and any arguments
 * that come first. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <windows.h>

typedef LONG(WINAPI *Spawn)(char *const words[], int wait);

/* Every absolute path is on drive Z, which is Linux's root. */
static char *in_unix_spelling(char *word) {
  for (char *at = word; *at; at++) {
    if (toupper(at[0]) == 'Z' && at[1] == ':') memmove(at, at + 2, strlen(at + 2) + 1);
    if (*at == '\\') *at = '/';
  }
  return word;
}

int main(int count, char **given) {
  /* Wine's pipes do not reach a Linux process, so its messages come through a file. */
  char folder[MAX_PATH], log[MAX_PATH];
  if (!GetTempPathA(MAX_PATH, folder) || !GetTempFileNameA(folder, "zig", 0, log)) return 1;
  char **words = calloc(count + 4, sizeof *words);
  words[0] = "/bin/sh";
  words[1] = "-c";
  words[2] = "exec " ZIG " \"$@\" >\"$0\" 2>&1";
  words[3] = in_unix_spelling(strdup(log));
  for (int at = 1; at < count; at++) words[at + 3] = in_unix_spelling(given[at]);

  const Spawn spawn = (Spawn)GetProcAddress(GetModuleHandleA("ntdll"), "__wine_unix_spawnvp");
  const int status = spawn(words, TRUE);

  FILE *messages = fopen(log, "r");
  for (int letter; (letter = fgetc(messages)) != EOF;) fputc(letter, stderr);
  fclose(messages);
  remove(log);
  return status;
}
