//! `rsrdma exec --check`. Loads and stores are seen only on x86-64.

#![cfg(target_arch = "x86_64")]

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
    process::Command,
};

use rsrdma_harness::{Job, Mpi, Outcome, build_directory, source_root};
use serde_json::Value;

/// A checked job's outcome, and its JSON.
struct Checked {
    outcome: Outcome,
    report: Value,
}

/// These programs do many things once each, which the default budget would only sample.
const THOROUGH: [&str; 2] = ["--check-effort", "100"];

fn check(job: Job, options: &[&str]) -> Checked {
    let file = tempfile::NamedTempFile::new_in(build_directory()).unwrap();
    let outcome =
        job.check([options, &["--check-json", file.path().to_str().unwrap()]].concat()).outcome();
    let report = serde_json::from_slice(&fs::read(file).unwrap())
        .unwrap_or_else(|_| panic!("no report: {outcome}"));
    Checked { outcome, report }
}

impl Checked {
    fn findings(&self, category: &str) -> Vec<&Value> {
        let all = self.report["findings"].as_array().unwrap();
        all.iter().filter(|finding| finding["category"] == category).collect()
    }

    /// Only rsrdma's own windows are counted.
    fn is_clean(&self) {
        assert!(
            self.outcome.succeeded() && self.report["counts"]["windows"] != 0,
            "{}",
            self.outcome
        );
        assert!(
            self.outcome.stderr.contains("rsrdma: check: 0 races and 0 misuses")
                && !self.outcome.stderr.contains("so this one is not"),
            "{}",
            self.outcome
        );
    }

    fn has_failed_at_its_end(&self) {
        let outcome = &self.outcome;
        assert!(outcome.status.is_some_and(|status| !status.success()), "{outcome}");
        assert_eq!(outcome.stdout.matches("has finished").count(), 2, "{outcome}");
    }

    /// It must have printed the races that are marked in its source, each once, and nothing else.
    fn has_the_races_of(&self, source: &str, except: &str) {
        let mut marked = BTreeMap::<_, BTreeSet<_>>::new();
        for (line, name) in marks(source, "race: ").into_iter().filter(|(_, name)| name != except) {
            marked.entry(name).or_default().insert(line);
        }
        let found: BTreeSet<_> = self.findings("race").into_iter().map(lines).collect();
        let outcome = &self.outcome;
        assert_eq!(found, marked.into_values().collect(), "{outcome}");
        assert_eq!(outcome.stderr.matches("rsrdma: race: ").count(), found.len(), "{outcome}");
        assert!(self.findings("misuse").is_empty(), "{outcome}");
        self.has_failed_at_its_end();
    }
}

fn lines(finding: &Value) -> BTreeSet<u64> {
    finding["sides"].as_array().unwrap().iter().filter_map(|side| side["line"].as_u64()).collect()
}

fn program(file: &str) -> PathBuf {
    source_root().join("tests/programs").join(file)
}

/// The lines whose comments have a mark, with what follows that.
fn marks(source: &str, mark: &str) -> Vec<(u64, String)> {
    let text = fs::read_to_string(program(source)).unwrap();
    let marked = |(number, line): (u64, &str)| {
        let (_, rest) = ["/* ", "# ", "! "]
            .iter()
            .find_map(|comment| line.split_once(&format!(" {comment}{mark}")))?;
        Some((number, rest.trim_end_matches(" */").into()))
    };
    let all: Vec<_> = (1..).zip(text.lines()).filter_map(marked).collect();
    assert!(!all.is_empty());
    all
}

macro_rules! in_each_place {
    ($($place:ident: $mpi:expr, $hosts:literal;)*) => {$(
        mod $place {
            use super::*;

            fn job(program: &str) -> Job {
                Job::program(program).mpi($mpi).spread(2, $hosts)
            }

            #[test]
            fn each_race_is_found_with_both_its_lines() {
                let except = if $hosts > 1 { "on_one_host" } else { "" };
                check(job("races"), &THOROUGH).has_the_races_of("races.c", except);
            }

            #[test]
            fn each_cure_is_seen() {
                check(job("races").args(["cured"]), &THOROUGH).is_clean();
            }

            #[test]
            fn openmp_orders_threads() {
                check(job("races_openmp"), &THOROUGH).has_the_races_of("races_openmp.c", "");
                check(job("races_openmp").args(["cured"]), &THOROUGH).is_clean();
            }

            #[test]
            fn the_program_does_not_notice_the_watcher() {
                let checked = check(job("watched"), &THOROUGH);
                checked.is_clean();
                assert!(checked.report["counts"]["loads_and_stores"].as_u64() > Some(600), "{}", checked.report);
            }

            #[test]
            fn each_misuse_is_named() {
                let checked = check(job("misuses").param("lenient", 1), &[]);
                let (found, marked) = (checked.findings("misuse"), marks("misuses.c", "misuse: "));
                for (line, words) in &marked {
                    let is_it = |finding: &&Value| lines(finding).contains(line) && finding["cause"].as_str().unwrap().contains(words);
                    assert!(found.iter().any(is_it), "line {line}, {words}: {}", checked.outcome);
                }
                assert_eq!(found.len(), marked.len(), "{}", checked.outcome);
                checked.has_failed_at_its_end();
            }
        }
    )*};
}

in_each_place! {
    one_host: Mpi::selected(), 1;
    two_hosts: Mpi::selected(), 2;
    preloaded: Mpi::other(), 1;
}

#[test]
fn threads_may_complete_each_others_operations_and_reuse_each_others_memory() {
    for case in ["threads_attach_while_others_access", "threads_make_windows_at_once"] {
        check(Job::program("threads").env("ONLY", case), &[]).is_clean();
    }
}

#[test]
fn fortran_has_its_own_lines() {
    check(Job::program("races_fortran"), &[]).has_the_races_of("races_fortran.f90", "");
}

#[test]
fn python_has_its_own_lines() {
    let mut need = Command::new(source_root().join("scripts/need-python"));
    let output = need.args(["package", "numpy", "mpi4py", "ml_dtypes"]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let python = PathBuf::from(String::from_utf8(output.stdout).unwrap().trim()).join("bin/python");
    check(Job::executable(python).args([program("races.py")]), &[])
        .has_the_races_of("races.py", "");
}

#[test]
fn a_call_that_ends_the_job_is_named_first() {
    for (how, words) in [
        ("deadlock", "the job is deadlocked"),
        ("mismatch", "in its place"),
        ("fatal", "no rank -9"),
        ("abort", "rsrdma: race: "),
    ] {
        let stderr = Job::program("misuses").args([how]).check([""; 0]).fails().stderr;
        assert!(
            stderr.contains(words) && stderr.contains("in end_the_job (misuses.c:"),
            "{stderr}"
        );
    }
}

#[test]
fn random_programs_raise_no_alarm_and_each_dropped_flush_does() {
    let job = Job::program("random_programs").args(["1", "16"]).spread(3, 2);
    check(job.clone(), &[]).is_clean();
    let checked = check(job.env("MUTATE", "1"), &[]);
    let counts = checked
        .outcome
        .stdout
        .lines()
        .filter_map(|line| line.strip_prefix("mutations: ")?.parse::<u64>().ok());
    let races = checked.findings("race").into_iter().filter_map(|race| race["count"].as_u64());
    let mutations: u64 = counts.sum();
    assert!(mutations > 5 && races.sum::<u64>() == mutations, "{}", checked.outcome);
}

#[test]
fn a_missing_fence_is_found_in_a_window_that_is_only_sampled() {
    let checked = check(Job::program("stencil").args(["40", "racy"]), &[]);
    let is_the_halo = |race: &&Value| {
        race["sides"][0]["call"] == "MPI_Put" && race["sides"][1]["function"] == "relax"
    };
    assert!(checked.findings("race").iter().any(is_the_halo), "{}", checked.outcome);
    assert!(
        checked.outcome.stderr.contains("intervals between synchronisations had only some"),
        "{}",
        checked.outcome
    );
    check(Job::program("stencil").args(["40"]).share_heap(), &[]).is_clean();
}

#[test]
fn without_the_watcher_operations_are_still_compared_and_the_summary_says_so() {
    let checked = check(Job::program("races"), &["--check-effort", "0"]);
    let races = checked.findings("race");
    assert!(
        races.len() > 5 && !races.iter().any(|race| race["sides"][1]["call"] == "load"),
        "{}",
        checked.outcome
    );
    assert!(
        checked.outcome.stderr.contains("unwatched: all loads and stores"),
        "{}",
        checked.outcome
    );
}

#[test]
fn a_suppression_hides_a_race_and_a_bad_one_is_named() {
    let file = tempfile::NamedTempFile::new_in(build_directory()).unwrap();
    let (job, options) = (
        Job::program("races").env("ONLY", "locks"),
        ["--suppressions", file.path().to_str().unwrap()],
    );
    fs::write(&file, "\u{feff}# known\r\nrace:lock*\r\n").unwrap();
    let checked = check(job.clone(), &options);
    checked.is_clean();
    assert_eq!(checked.report["counts"]["suppressed"], 1);
    fs::write(&file, "race:locks\nlocks\n").unwrap();
    let stderr = job.check(options).fails().stderr;
    assert!(stderr.contains("line 2: cannot read \"locks\""), "{stderr}");
}
