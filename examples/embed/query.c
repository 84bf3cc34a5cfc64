/* A query engine whose threads interpret each filter until its compiled form is ready.
 *
 *   cc query.c -pthread $(pkg-config --cflags --libs kiln) -o query
 *   ./query 'price > 900 and (count < 3 or region = 7)' 'region != 0'
 *
 * A filter is parsed into a tree, and C is written from the tree: none of the user's text is in it.
 */
#include <kiln.h>

#include <ctype.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

enum { ROWS = 1 << 18, BLOCK = 1 << 12, THREADS = 3, NODES_MAX = 64, QUERIES_MAX = 16 };

static const char *const COLUMNS[] = {"price", "count", "region"};
static int table[ROWS][COUNT(COLUMNS)];

/* Filters ************************************************************************************* */

typedef enum { OR, AND, AT_MOST, AT_LEAST, UNEQUAL, EQUAL, LESS, MORE } operation;
static const char *const WORDS[] = {"or", "and", "<=", ">=", "!=", "=", "<", ">"};
static const char *const IN_C[] = {"|", "&", "<=", ">=", "!=", "==", "<", ">"};

/* OR and AND join two nodes; the rest compare a column with a number. */
typedef struct node {
  operation operation;
  const struct node *left, *right;
  int column, number;
} node;

typedef struct {
  const char *at;
  node nodes[NODES_MAX];
  int count, depth;
} parser;

/* Consumes a word if it comes next. */
static bool take(parser *in, const char *word) {
  while (isspace((unsigned char)*in->at)) in->at++;
  bool matches = strncmp(in->at, word, strlen(word)) == 0;
  if (matches) in->at += strlen(word);
  return matches;
}

/* Consumes the next word if it is among `words`, from `first` on. Returns its index, or -1. */
static int take_any(parser *in, const char *const *words, int first, int count) {
  for (int i = first; i < count; i++)
    if (take(in, words[i])) return i;
  return -1;
}

static const node *add_node(parser *in, node made) {
  if (in->count == NODES_MAX) return NULL;
  in->nodes[in->count] = made;
  return &in->nodes[in->count++];
}

static const node *parse_comparison(parser *in) {
  int column = take_any(in, COLUMNS, 0, COUNT(COLUMNS));
  int how = column < 0 ? -1 : take_any(in, WORDS, AT_MOST, COUNT(WORDS));
  char *end;
  long number = strtol(in->at, &end, 10);
  if (how < 0 || end == in->at || number != (int)number) return NULL;
  in->at = end;
  return add_node(in, (node){.operation = how, .column = column, .number = (int)number});
}

static const node *parse_chain(parser *in, operation joint);

static const node *parse_term(parser *in) {
  if (!take(in, "(")) return parse_comparison(in);
  const node *inner = ++in->depth < NODES_MAX ? parse_chain(in, OR) : NULL;
  in->depth--;
  return inner && take(in, ")") ? inner : NULL;
}

/* Parses operands joined by "or" or by "and", of which "and" binds more tightly. */
static const node *parse_chain(parser *in, operation joint) {
  const node *left = NULL;
  do {
    const node *right = joint == OR ? parse_chain(in, AND) : parse_term(in);
    left = left && right ? add_node(in, (node){joint, left, right, 0, 0}) : right;
  } while (left && take(in, WORDS[joint]));
  return left;
}

/* Returns NULL if the text is not a filter, and leaves `in->at` at the mistake. */
static const node *parse(parser *in, const char *text) {
  in->at = text;
  const node *root = parse_chain(in, OR);
  return *in->at ? NULL : root;
}

/* The two ways to run a filter **************************************************************** */

static bool holds(const node *filter, const int *row) {
  int value = row[filter->column], number = filter->number;
  switch (filter->operation) {
  case OR:
    return holds(filter->left, row) || holds(filter->right, row);
  case AND:
    return holds(filter->left, row) && holds(filter->right, row);
  case AT_MOST:
    return value <= number;
  case AT_LEAST:
    return value >= number;
  case UNEQUAL:
    return value != number;
  case EQUAL:
    return value == number;
  case LESS:
    return value < number;
  default:
    return value > number;
  }
}

static int interpret(const node *filter, int first) {
  int matches = 0;
  for (int i = first; i < first + BLOCK; i++) matches += holds(filter, table[i]);
  return matches;
}

typedef int scanner(int rows[][COUNT(COLUMNS)]);

static void write_test(FILE *out, const node *filter) {
  if (!filter->left) {
    fprintf(out, "(rows[i][%d] %s %d)", filter->column, IN_C[filter->operation], filter->number);
    return;
  }
  fputs("(", out);
  write_test(out, filter->left);
  fputs(IN_C[filter->operation], out);
  write_test(out, filter->right);
  fputs(")", out);
}

/* Makes the request that compiles a filter. Returns NULL if memory runs out, which kiln reports
 * when the job is waited for. */
static kiln_request *request_scanner(const node *filter) {
  char *source = NULL;
  size_t size;
  FILE *out = open_memstream(&source, &size);
  if (!out) return NULL;
  fprintf(out, "int scan(int rows[][%d]) {\n  int matches = 0;\n", COUNT(COLUMNS));
  fprintf(out, "  for (int i = 0; i < %d; i++) matches += ", BLOCK);
  write_test(out, filter);
  fputs(";\n  return matches;\n}\n", out);
  kiln_request *request = fclose(out) == 0 ? kiln_request_new("c") : NULL;
  kiln_request_set(request, "source", source);
  free(source);
  return request;
}

/* Queries ************************************************************************************* */

typedef struct {
  parser parser;
  const node *filter;
  scanner *_Atomic compiled;
} query;

static query queries[QUERIES_MAX];
static int query_count;
static atomic_bool is_over, has_failed;

/* Scans the table, and switches to the compiled filter at the first block for which it is ready. */
static int count_matches(const query *each) {
  int matches = 0;
  for (int first = 0; first < ROWS; first += BLOCK) {
    scanner *scan = each->compiled;
    matches += scan ? scan(&table[first]) : interpret(each->filter, first);
  }
  return matches;
}

static int answers[QUERIES_MAX]; /* Each query's count, from the interpreter alone. */

/* A client thread never calls kiln, and so never waits for it. Its last round starts after every
 * compile has ended. */
static void *ask_repeatedly(void *unused) {
  for (bool is_last = false; !is_last;) {
    is_last = is_over;
    for (int i = 0; i < query_count; i++)
      if (count_matches(&queries[i]) != answers[i]) has_failed = true;
  }
  return unused;
}

/* Gives a finished job's code to its query. If the compile failed, the query stays interpreted. */
static void adopt(kiln_job *job) {
  kiln_error *error = NULL;
  scanner *scan = (scanner *)kiln_symbol(job, "scan", &error);
  query *owner = kiln_tag(job);
  if (scan) owner->compiled = scan;
  if (error) fprintf(stderr, "query: %s\n", error->message);
  kiln_error_free(error);
}

/* Submits every filter, and adopts each as it finishes. A server would poll its sockets here too.
 * The jobs are never freed, so their code stays loaded until kiln_close. */
static void compile_all(kiln_engine *engine) {
  int pending = 0;
  for (int i = 0; i < query_count; i++) {
    kiln_request *request = request_scanner(queries[i].filter);
    kiln_request_tag(request, &queries[i]);
    pending += kiln_load(engine, request) != NULL;
  }
  struct pollfd news = {.fd = kiln_fd(engine), .events = POLLIN};
  while (pending && (poll(&news, 1, -1) > 0 || errno == EINTR))
    for (kiln_job *job; (job = kiln_next(engine)); pending--) adopt(job);
}

static void serve(kiln_engine *engine) {
  pthread_t clients[THREADS];
  int count = 0;
  while (count < THREADS && pthread_create(&clients[count], NULL, ask_repeatedly, NULL) == 0)
    count++;
  compile_all(engine);
  is_over = true;
  while (count) pthread_join(clients[--count], NULL);
}

static void fill_table(void) {
  for (int i = 0; i < ROWS; i++) {
    table[i][0] = i * 37 % 1000;
    table[i][1] = i % 11;
    table[i][2] = i / 7 % 10;
  }
}

static bool add_query(const char *text) {
  query *made = &queries[query_count];
  made->filter = parse(&made->parser, text);
  if (made->filter)
    answers[query_count++] = count_matches(made);
  else
    fprintf(stderr, "query: cannot read the filter at '%s'\n", made->parser.at);
  return made->filter;
}

int main(int argc, char **argv) {
  if (argc < 2 || argc > QUERIES_MAX + 1) {
    fputs("usage: query FILTER...\n", stderr);
    return 2;
  }
  fill_table();
  for (int i = 1; i < argc; i++)
    if (!add_query(argv[i])) return 2;

  kiln_error *error = NULL;
  kiln_engine *engine = kiln_open(NULL, &error);
  if (!engine) {
    fprintf(stderr, "query: %s\n", error->message);
    return 1;
  }
  serve(engine);
  for (int i = 0; i < query_count; i++)
    printf("%d rows, %s\n", answers[i], queries[i].compiled ? "compiled" : "interpreted");
  kiln_close(engine);
  if (has_failed) fputs("query: the compiled and interpreted forms disagree\n", stderr);
  return has_failed;
}
