//! The examples at the end of each command's help. The tests check that each is a valid call.

pub(crate) const MLB: &str = "Examples:
  mlb init                                 # write an mlb.toml for this project
  mlb develop                              # make a .venv to work in
  mlb realise -o dist                      # build it, and copy the output out
  mlb explain                              # say why each step would run, or did
  mlb realise --remote s3://team/cache --push   # share the results
  mlb doctor                               # check this machine and the remotes";

pub(crate) const REALISE: &str = "Examples:
  mlb realise wheel -o dist                # build one target, and copy it out
  mlb realise -p python=3.12               # set a param
  mlb realise --matrix python=3.11,3.12    # build for each value
  mlb realise -f Dockerfile -p VERSION=2   # build an image, with an ARG
  mlb realise --remote s3://team/cache --push --report run.html
  mlb realise --matrix python=3.11,3.12 --executor slurm --remote s3://team/cache
  mlb realise wheel --rebuild              # see whether a step is reproducible";

pub(crate) const DEVELOP: &str = "Examples:
  mlb develop                              # then `source .venv/bin/activate`
  mlb develop test-env --to .venv-test
  mlb develop --remote s3://team/cache     # with the packages that CI has built";

pub(crate) const EXPLAIN: &str = "Examples:
  mlb explain wheel                        # compare with the last build here
  mlb explain wheel --host                 # list what it used of this machine
  mlb explain --remote s3://team/cache     # on a fresh runner, with the remote's";

pub(crate) const GRAPH: &str = "Examples:
  mlb graph                                # a tree, with what is cached
  mlb graph wheel --format dot             # for Graphviz
  mlb graph --format mermaid               # for Markdown";

pub(crate) const MATRIX: &str = "Examples:
  mlb matrix wheel --matrix python=3.11,3.12 --remote s3://team/cache";

pub(crate) const RUN: &str = "Examples:
  mlb run env -- python train.py           # with the env's Python, in this folder
  mlb run -f Dockerfile -- bash            # in the image";

pub(crate) const SHELL: &str = "Examples:
  mlb shell wheel                          # where its script would start
  mlb shell --failed                       # in what the last failure left
  mlb shell --failed wheel -- cat config.log
  mlb shell -f Dockerfile image:12         # before the RUN on line 12";

pub(crate) const LOG: &str = "Examples:
  mlb log wheel
  mlb log wheel --remote s3://team/cache   # of a build on another machine";

pub(crate) const LOCK: &str = "Examples:
  mlb lock                                 # pin what has no pin yet
  mlb lock --update torch                  # move one source to its newest";

pub(crate) const EXPORT: &str = "Examples:
  mlb export env --to env.tar.zst
  mlb export -f Dockerfile --to docker-archive:app.tar:app:1";

pub(crate) const CACHE: &str = "Examples:
  mlb cache push --remote /mnt/shared/mlb
  mlb cache stats
  mlb cache gc --max-size 50G
  mlb cache gc --remote s3://team/cache --max-age 30d --dry-run";

pub(crate) const KEY: &str = "Examples:
  mlb key generate release.key             # prints the public key";

pub(crate) const DOCTOR: &str = "Examples:
  mlb doctor
  mlb doctor --remote s3://team/cache";

pub(crate) const COMPLETIONS: &str = "Examples:
  mlb completions bash > ~/.local/share/bash-completion/completions/mlb
  mlb completions fish > ~/.config/fish/completions/mlb.fish";

pub(crate) const MAN: &str = "Examples:
  mlb man ~/.local/share/man/man1          # then `man mlb-realise` works";

pub(crate) const INIT: &str = "Examples:
  mlb init                                 # then `mlb realise` builds this project
  mlb init --host-tools                    # with the Python and compilers on PATH
  mlb init ../other";

pub(crate) const SCHEMA: &str = "Examples:
  mlb schema > mlb.schema.json";
