//! The `rsrdma` command, as a user and as an administrator would run it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use rsrdma_harness::{Hosts, InTime, Job, Mpi, rsrdma_binary, source_root, wait_in_time};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Open MPI lists a folder of components and then looks at each name. If one has gone by then, `MPI_Init` fails.
fn assert_new_names_stay(folder: &Path, write: impl FnOnce()) {
    let watcher = Inotify::init(InitFlags::IN_NONBLOCK).unwrap();
    watcher.add_watch(folder, AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO).unwrap();
    write();
    for event in watcher.read_events().expect("something is written there") {
        let path = folder.join(event.name.unwrap());
        assert!(path.exists(), "{} came and went", path.display());
    }
}

/// The command, for a user with this home directory and no settings.
fn rsrdma(home: &TempDir) -> Command {
    let mut command = Command::new(rsrdma_binary());
    let inherited = ["PATH", "LD_LIBRARY_PATH"].map(|name| Some((name, std::env::var_os(name)?)));
    command.env_clear().envs(inherited.into_iter().flatten());
    command.env("HOME", home.path()).env("TMPDIR", home.path()).current_dir(home.path());
    command
}

#[track_caller]
fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

#[track_caller]
fn succeeds(command: &mut Command) -> String {
    stdout(command.output_in_time())
}

#[track_caller]
fn fails(command: &mut Command, status: i32, words: &str) {
    let output = command.output_in_time();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(status) && message.contains(words),
        "{}: {message}",
        output.status
    );
}

/// Everything under `root`, relative to it.
fn tree(root: &Path) -> BTreeSet<PathBuf> {
    let listing =
        succeeds(Command::new("find").arg(root).args(["-mindepth", "1", "-printf", "%P\n"]));
    listing.lines().map(PathBuf::from).collect()
}

mod exec {
    use super::*;

    const PATH: &str = "OMPI_MCA_opal_mca_base_component_path";
    const CHECKSUM: &str =
        r#"cksum <"${OMPI_MCA_opal_mca_base_component_path%%:*}/mca_mpool_rsrdma.so""#;

    #[test]
    fn keeps_arguments_status_and_signals() {
        let home = TempDir::new().unwrap();
        let mut print = rsrdma(&home);
        print
            .args(["exec", "printf", "[%s]", "--help", "--", "", "a b"])
            .arg(OsStr::from_bytes(b"\xff"));
        assert_eq!(print.output_in_time().stdout, b"[--help][--][][a b][\xff]");

        let status =
            |script| rsrdma(&home).args(["exec", "sh", "-c", script]).output_in_time().status;
        assert_eq!(status("exit 42").code(), Some(42));
        assert_eq!(status("kill -TERM $$").signal(), Some(15));
        fails(rsrdma(&home).args(["exec", "./absent"]), 127, "cannot run ./absent");

        for setup in ["", "trap '' PIPE HUP;"] {
            let signals = |through: &str| {
                let script =
                    format!("{setup} exec {through} grep -E 'SigBlk|SigIgn' /proc/self/status");
                succeeds(
                    Command::new("sh")
                        .env("HOME", home.path())
                        .args(["-c", &script])
                        .arg(rsrdma_binary()),
                )
            };
            assert_eq!(signals("\"$0\" exec"), signals(""), "after {setup:?}");
        }
    }

    #[test]
    fn keeps_the_users_settings() {
        let home = TempDir::new().unwrap();
        let mut command = rsrdma(&home);
        let usual = "OMPI_MCA_mca_base_component_path";
        command.envs([(usual, "/mine"), ("OMPI_MCA_pml", "ucx"), ("OMPI_MCA_osc", "^ucx")]);
        let seen = succeeds(command.args([
            "exec",
            "printenv",
            PATH,
            usual,
            "OMPI_MCA_pml",
            "OMPI_MCA_osc",
        ]));
        let [path, usual_path, "ucx", "rsrdma"] = seen.lines().collect::<Vec<_>>()[..] else {
            panic!("{seen}")
        };
        assert!(path.ends_with(":/mine") && path == usual_path, "{seen}");

        let mut command = rsrdma(&home);
        command.env("OMPI_MCA_osc", "rsrdma, sm").args(["exec", "printenv", "OMPI_MCA_osc"]);
        assert_eq!(succeeds(&mut command), "rsrdma,sm\n");

        fs::create_dir(home.path().join(".openmpi")).unwrap();
        fs::write(home.path().join(".openmpi/mca-params.conf"), "mca_component_path = /filed\n")
            .unwrap();
        assert!(succeeds(rsrdma(&home).args(["exec", "printenv", PATH])).ends_with(":/filed\n"));
    }

    #[test]
    fn never_falls_back_unasked() {
        let home = TempDir::new().unwrap();
        fails(
            rsrdma(&home).env("OMPI_MCA_osc", "sm").args(["exec", "true"]),
            1,
            "rules rsrdma out",
        );

        let lose_it = format!("unset {PATH}; exec \"$0\"");
        let job = Job::program("component").env("ONLY", "who_serves").on(1, 1);
        // Open MPI 4.1 sometimes loses its own message, so the two jobs show the cause instead.
        let served = job.clone().wrapper(["sh", "-c", r#"exec "$0""#]).succeeds();
        assert!(served.stdout.contains("window"), "{served}");
        let outcome = job.wrapper(["sh", "-c", &lose_it]).fails();
        assert!(!outcome.stdout.contains("window"), "{outcome}");
    }

    #[test]
    fn hundreds_may_start_at_once() {
        let home = TempDir::new().unwrap();
        // All wait for the end of one pipe.
        let (gate, closer) = std::io::pipe().unwrap();
        let start = |_| {
            let mut rank = Command::new("sh");
            rank.args(["-c", r#"read -r _; exec "$0" exec sh -c "$1""#])
                .arg(rsrdma_binary())
                .arg(CHECKSUM);
            rank.env("RSRDMA_CACHE_DIR", home.path().join("cache"))
                .stdin(gate.try_clone().unwrap());
            rank.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
        };
        let ranks: Vec<_> = (0..200).map(start).collect();
        drop(closer);
        let seen: BTreeSet<_> = ranks.into_iter().map(|rank| stdout(wait_in_time(rank))).collect();
        assert_eq!(
            tree(&home.path().join("cache")).len(),
            3,
            "a folder, the component and its link"
        );
        assert_eq!(seen, [succeeds(rsrdma(&home).args(["exec", "sh", "-c", CHECKSUM]))].into());
    }

    #[test]
    fn unpacking_does_not_disturb_a_rank_that_is_starting() {
        let home = TempDir::new().unwrap();
        let path = succeeds(rsrdma(&home).args(["exec", "printenv", PATH]));
        let folder = Path::new(path.split(':').next().unwrap());
        fs::remove_file(folder.join("mca_osc_rsrdma.so")).unwrap();
        assert_new_names_stay(folder, || {
            succeeds(rsrdma(&home).args(["exec", "--share-heap", "true"]));
        });
    }

    #[test]
    fn mends_or_avoids_a_bad_cache() {
        let home = TempDir::new().unwrap();
        let checksum = || succeeds(rsrdma(&home).args(["exec", "sh", "-c", CHECKSUM]));
        let folder = || {
            let path = succeeds(rsrdma(&home).args(["exec", "printenv", PATH]));
            PathBuf::from(path.split(':').next().unwrap())
        };
        let (whole, cache) = (checksum(), home.path().join(".cache/rsrdma"));
        assert!(folder().starts_with(&cache));
        fs::write(folder().join("mca_osc_rsrdma.so"), "cut short").unwrap();
        assert_eq!(checksum(), whole);

        fs::set_permissions(&cache, Permissions::from_mode(0o777)).unwrap();
        assert!(!folder().starts_with(&cache));
        fails(
            rsrdma(&home).env("RSRDMA_CACHE_DIR", &cache).args(["exec", "true"]),
            1,
            "other users may write",
        );
    }
}

mod routes {
    use super::*;

    /// The path, and the names of the preloaded files.
    fn seen(job: Job) -> String {
        let stdout = job.succeeds().stdout;
        let line = stdout.lines().find_map(|line| line.strip_prefix("path ")).expect(&stdout);
        let (path, files) = line.trim_end_matches(']').split_once(", preloaded [").unwrap();
        let names = files.split_terminator(':').filter_map(|file| file.rsplit('/').next());
        [path].into_iter().chain(names).collect::<Vec<_>>().join(" ")
    }

    fn mpich() -> Job {
        Job::program("one_window").mpi(&Mpi::debians_mpich())
    }

    fn compile(home: &TempDir, options: &str) {
        let mut compiler = Mpi::debians_mpich().compiler("mpicc");
        compiler.args(options.split(' ')).arg("-I").arg(source_root().join("include"));
        succeeds(
            compiler
                .arg(source_root().join("tests/programs/one_window.c"))
                .current_dir(home.path()),
        );
    }

    #[test]
    fn the_command_links_no_mpi() {
        let libraries = succeeds(Command::new("ldd").arg(rsrdma_binary()));
        assert!(libraries.contains("libc.so") && !libraries.contains("libmpi"), "{libraries}");
    }

    #[test]
    fn only_other_mpis_get_the_preload_and_after_the_users() {
        assert_eq!(seen(Job::program("one_window")), "sm");
        // The harness gives MPICH a preload of its own.
        let seen = |job| seen(job).replace(" libtest_hosts.so", "");
        assert_eq!(seen(mpich().env("LD_PRELOAD", "libm.so.6")), "sm libm.so.6 librsrdma.so");
        assert_eq!(seen(mpich().wrapper(["sh", "-c", r#"exec "$0""#])), "sm librsrdma.so");
        assert_eq!(seen(mpich().share_heap()), "mapped share_heap.so librsrdma.so");
    }

    #[test]
    fn a_profile_is_recorded_under_another_mpi() {
        let home = TempDir::new().unwrap();
        mpich().profile(home.path().join("run")).succeeds();
        let report = succeeds(rsrdma(&home).args(["report", "run"]));
        assert!(report.starts_with("one_window, 2 ranks"), "{report}");
    }

    #[test]
    fn an_indirect_dependency_counts_also_behind_a_wrapper() {
        let home = TempDir::new().unwrap();
        compile(&home, "-shared -fPIC -o libmain.so");
        succeeds(Command::new("gcc").args(["./libmain.so", "-o", "app"]).current_dir(home.path()));
        for words in [&["./app"][..], &["nice", "-n", "1", "./app"]] {
            let stdout = succeeds(rsrdma(&home).arg("exec").args(words));
            assert!(stdout.contains("librsrdma.so]"), "{stdout}");
        }
    }

    #[test]
    fn the_launcher_of_another_kind_of_mpi_is_refused() {
        let (open_mpi, mpich) = (Mpi::selected(), &Mpi::debians_mpich());
        for (program, launcher) in [(open_mpi, mpich), (mpich, open_mpi)] {
            let outcome = Job::executable(program.compile("one_window")).mpi(launcher).fails();
            assert!(outcome.stderr.contains("start it with that library's mpiexec"), "{outcome}");
        }
    }

    #[test]
    fn a_static_mpi_is_refused_even_if_stripped() {
        let home = TempDir::new().unwrap();
        compile(&home, "-c");
        // It never runs, so it may lack what MPICH needs.
        let words = "one_window.o -l:libmpich.a -s -Wl,--unresolved-symbols=ignore-all -o app";
        succeeds(Command::new("gcc").args(words.split(' ')).current_dir(home.path()));
        fails(rsrdma(&home).args(["exec", "./app"]), 1, "linked statically");
    }

    #[test]
    fn bench_is_served_by_what_exec_says() {
        let cases = [
            "bench",
            "--json",
            "--budget",
            "1",
            "--memory",
            "alloc-mem",
            "--cases",
            "accumulate:4,random-rget:4k,pscw",
        ];
        let job = Job::executable(rsrdma_binary()).args(cases).mpi(Mpi::other());
        for (job, server) in [(job.clone(), "rsrdma/mapped"), (job.without_exec(), "stock")] {
            let outcome = job.succeeds();
            assert_eq!(
                outcome.stdout.matches(&format!(r#""served_by":"{server}"#)).count(),
                3,
                "{outcome}"
            );
        }
    }
}

mod settings {
    use super::*;

    #[test]
    fn set_names_a_parameter_or_gets_the_nearest() {
        let home = TempDir::new().unwrap();
        let words = "exec --set verbose=1 --set OFI_RAILS=2 printenv RSRDMA_VERBOSE RSRDMA_OFI_RAILS RSRDMA_WARN_UNUSED";
        assert_eq!(succeeds(rsrdma(&home).args(words.split(' '))), "1\n2\n1\n");
        for (setting, status, words) in [
            ("verbos=1", 1, "did you mean verbose?"),
            ("verbose=loud", 1, "but it takes"),
            ("verbose", 2, "NAME=VALUE"),
        ] {
            fails(rsrdma(&home).args(["exec", "--set", setting, "true"]), status, words);
        }
    }

    #[test]
    fn a_file_is_read_as_typed_and_yields_to_the_environment() {
        let home = TempDir::new().unwrap();
        let text = "\u{feff}# ours\r\nosc_rsrdma_workers = 2\r\n\r\nreport=1\nRSRDMA_VERBOSE = 3\nbtl = self,tcp";
        fs::write(home.path().join("site.conf"), text).unwrap();
        let mut command = rsrdma(&home);
        command.env("OMPI_MCA_osc_rsrdma_verbose", "1").args([
            "exec",
            "--settings",
            "site.conf",
            "printenv",
        ]);
        command.args(
            ["workers", "report", "verbose"].map(|name| format!("OMPI_MCA_osc_rsrdma_{name}")),
        );
        assert_eq!(succeeds(command.arg("OMPI_MCA_btl")), "2\n1\n1\nself,tcp\n");
        for (text, words) in [
            ("\nosc_rsrdma_worker = 2", "line 2: there is no parameter"),
            ("workers: 2", "line 1: write"),
        ] {
            fs::write(home.path().join("site.conf"), text).unwrap();
            fails(rsrdma(&home).args(["exec", "--settings", "site.conf", "true"]), 1, words);
        }
    }

    #[test]
    fn a_program_in_place_of_a_subcommand_gets_a_hint() {
        fails(rsrdma(&TempDir::new().unwrap()).arg("./app"), 2, "rsrdma exec ./app");
    }
}

mod install {
    use super::*;

    #[test]
    fn does_not_disturb_the_jobs_of_the_open_mpi_in_its_prefix() {
        let home = TempDir::new().unwrap();
        let components = home.path().join("mpi/lib/openmpi");
        fs::create_dir_all(&components).unwrap();
        assert_new_names_stay(&components, || {
            succeeds(rsrdma(&home).args(["install", "--prefix", "mpi"]));
        });
    }

    #[test]
    fn uninstall_removes_exactly_what_was_written() {
        let home = TempDir::new().unwrap();
        fs::create_dir_all(home.path().join("used/include")).unwrap();
        fs::create_dir_all(home.path().join("used/bin")).unwrap();
        fs::write(home.path().join("used/bin/other"), "kept").unwrap();
        let before = tree(home.path());
        for prefix in ["used", "a new/deep/prefix/"] {
            for _again in 0..2 {
                succeeds(rsrdma(&home).args(["install", "--prefix", prefix]));
            }
            let prefix = home.path().join(prefix);
            let link = fs::read_link(prefix.join("lib/openmpi/mca_mpool_rsrdma.so")).unwrap();
            assert_eq!(link, Path::new("mca_osc_rsrdma.so"));
            for (file, words) in [
                ("man/man1/rsrdma-exec.1", r"\-\-share\-heap"),
                ("bash-completion/completions/rsrdma", "--share-heap"),
            ] {
                assert!(
                    fs::read_to_string(prefix.join("share").join(file)).unwrap().contains(words),
                    "{file}"
                );
            }
            assert!(prefix.join("lib/librsrdma.so").is_file());
            succeeds(
                Command::new(prefix.join("bin/rsrdma"))
                    .args(["uninstall", "--prefix"])
                    .arg(&prefix),
            );
            assert_eq!(tree(home.path()), before);
        }
        fails(rsrdma(&home).args(["uninstall", "--prefix", "used"]), 1, "nothing is installed");
    }

    #[test]
    fn a_strangers_file_is_neither_replaced_nor_removed() {
        let home = TempDir::new().unwrap();
        fs::create_dir_all(home.path().join("p/include")).unwrap();
        fs::write(home.path().join("p/include/rsrdma.h"), "mine").unwrap();
        let before = tree(home.path());
        fails(
            rsrdma(&home).args(["install", "--prefix", "p"]),
            1,
            "rsrdma.h is not from `rsrdma install`",
        );
        assert_eq!(tree(home.path()), before);

        succeeds(rsrdma(&home).args(["install", "--prefix", "q"]));
        let list = json!({"files": ["../p/include/rsrdma.h"], "folders": [], "prefix_folders": 0});
        fs::write(home.path().join("q/share/rsrdma/installed.json"), list.to_string()).unwrap();
        fails(rsrdma(&home).args(["uninstall", "--prefix", "q"]), 1, "outside the prefix");
        assert!(tree(home.path()).is_superset(&before));
    }

    #[test]
    fn the_module_makes_mpirun_find_the_component() {
        let home = TempDir::new().unwrap();
        succeeds(rsrdma(&home).args(["install", "--prefix", "a $[prefix]"]));
        let modules = home.path().join("a $[prefix]/share/modulefiles");
        let load = r#"eval "$(modulecmd sh load rsrdma)" && command -v rsrdma && exec "$0""#;
        let job =
            Job::program("component").env("ONLY", "who_serves").without_exec().mca("osc", "rsrdma");
        let outcome = job.env("MODULEPATH", modules).wrapper(["sh", "-c", load]).succeeds();
        assert!(
            outcome.stdout.contains("prefix]/bin/rsrdma") && outcome.stdout.contains("our window"),
            "{outcome}"
        );
    }
}

mod info {
    use super::*;

    fn info() -> Job {
        Job::executable(rsrdma_binary()).without_exec().args(["info"])
    }

    #[test]
    fn tries_the_path_between_each_pair_of_hosts() {
        let outcome = info().args(["--json"]).on(2, 2).succeeds();
        let report: Value = serde_json::from_str(&outcome.stdout).expect(&outcome.stdout);
        let paths = report["paths"].as_array().unwrap().iter();
        let paths: Vec<_> = paths
            .map(|p| json!([p["from"], p["to"], p["memory"], p["path"], p["error"]]))
            .collect();
        let from = |here, there| {
            [(here, "allocated", "mapped"), (there, "allocated", "ofi"), (here, "private", "sm")]
                .map(|(to, memory, path)| json!([here, to, memory, path, null]))
        };
        assert_eq!(paths, [from("h0", "h1"), from("h1", "h0")].concat());
        assert_eq!((&report["ok"], &report["hosts"][1]["ranks"]), (&json!(true), &json!([2, 3])));
        assert!(report["hosts"][0]["providers"][0].is_string(), "{report}");
        assert!(outcome.bytes_sent(0, 0).unwrap() > 2 << 20, "the transfer was real");
    }

    #[test]
    fn prints_each_table_of_protocols_once() {
        let outcome = info().on(2, 2).succeeds();
        let puts = |path: &str| {
            let heading = format!("Protocols on the path {path},");
            let tables = outcome.stdout.split("\n\n").filter(|text| text.starts_with(&heading));
            let rules = tables
                .flat_map(str::lines)
                .filter(|line| line.starts_with("  put  ") || line.starts_with("  put, get  "));
            rules.filter_map(|rule| rule.rsplit(' ').next()).collect::<Vec<_>>()
        };
        assert_eq!(puts("mapped"), ["mapped"], "{outcome}");
        assert_eq!(puts("ofi"), ["message", "rdma"], "{outcome}");
    }

    #[test]
    fn alone_it_finds_the_mpi_on_the_path() {
        let mpirun = Mpi::selected().tool("mpirun");
        let launcher = succeeds(Command::new(&mpirun).arg("--version"));
        let version = launcher.split_whitespace().nth(3).unwrap();
        let mut command = Command::new("sh");
        command
            .args(["-c", r#"PATH=${1%/*}:$PATH exec "$0" info"#])
            .arg(rsrdma_binary())
            .arg(mpirun);
        let host =
            Hosts { capture: true, time_limit: Some(Duration::from_secs(120)), ..Hosts::new(1) };
        let outcome = host.start(&command).unwrap().wait().unwrap();
        assert!(outcome.succeeded() && outcome.stderr.is_empty(), "{outcome}");
        assert!(outcome.stdout.contains(&format!("Open MPI v{version}")), "{outcome}");
        assert!(outcome.stdout.contains("private   memory  sm      ok"), "{outcome}");
    }

    #[test]
    fn tries_sm_on_hosts_with_one_rank() {
        let outcome = info().on(2, 1).succeeds();
        for line in
            ["h0 -> h0  private   memory  sm      ok", "h1 -> h1  private   memory  sm      ok"]
        {
            assert!(outcome.stdout.contains(line), "{line:?} is missing: {outcome}");
        }
    }

    #[test]
    fn says_what_to_change() {
        let job = info().on(2, 1).mca("btl_ofi_provider_include", "nonesuch").param("sm_cma", 0);
        let outcome = job.fails();
        for words in
            ["On h0, h1:", "no libfabric provider will do", "RSRDMA_SM_CMA is off", "FAILED"]
        {
            assert!(outcome.stdout.contains(words), "{words:?} is missing: {outcome}");
        }
    }

    #[test]
    fn reports_a_path_that_is_blocked() {
        let misdirect = r#"[ "$(hostname)" = h1 ] || ip neighbour replace 10.213.1.2 dev eth1 lladdr 02:00:00:00:00:99
            exec "$@""#;
        let job = info()
            .on(2, 1)
            .links(2)
            .mca("btl_tcp_if_include", "eth0")
            .wrapper(["sh", "-c", misdirect, "sh"]);
        let outcome = job.param("ofi_interface", "eth1").param("stall_seconds", 2).fails();
        let line =
            |path| outcome.stdout.lines().find(|line| line.contains(path)).unwrap_or_default();
        assert!(line("h0 -> h1").contains("firewall"), "{outcome}");
        assert!(line("h0 -> h0").ends_with("ok"), "{outcome}");
    }

    #[test]
    fn works_under_another_mpi_alone_and_under_exec() {
        let exec = Job::executable(rsrdma_binary()).args(["info"]).on(1, 2);
        // Across hosts, Debian's MPICH often hangs in `MPI_Finalize`, with or without rsrdma.
        for job in [info().on(1, 1), exec] {
            let outcome = job.mpi(Mpi::other()).succeeds();
            assert!(outcome.stdout.contains("h0 -> h0  private   memory  sm      ok"), "{outcome}");
        }
    }
}

mod tune {
    use super::*;

    fn tune(file: &Path) -> Job {
        let job = Job::executable(rsrdma_binary()).without_exec();
        job.args(
            ["tune", "--seconds", "2", "--output"]
                .map(OsStr::new)
                .into_iter()
                .chain([file.as_os_str()]),
        )
    }

    #[test]
    fn each_path_joins_the_file_which_open_mpi_then_applies() {
        let folder = TempDir::new().unwrap();
        let file = folder.path().join("site.conf");
        fs::write(&file, "osc_rsrdma_sm_rdma_bypass = 777").unwrap();
        for (hosts, path) in [(1, "sm"), (2, "ofi"), (1, "sm")] {
            let outcome = tune(&file).spread(2, hosts).succeeds();
            assert!(outcome.stderr.contains(&format!("{path}: round 1 of")), "{outcome}");
        }
        let text = fs::read_to_string(&file).unwrap();
        let settings: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
        let names: Vec<_> = settings.iter().filter_map(|line| line.split(' ').next()).collect();
        let kinds = ["put", "get", "dynamic_put", "dynamic_get"];
        let tuned =
            ["sm", "ofi"].map(|path| kinds.map(|kind| format!("osc_rsrdma_{path}_rdma_{kind}")));
        // Over TCP, a dynamic window has no RDMA.
        assert!(names[0].ends_with("bypass") && names[1..] == tuned.concat()[..6], "{text}");

        let info = Job::executable(rsrdma_binary()).args(["info"]).without_exec().on(2, 2);
        let outcome = info.mca("mca_base_envar_file_prefix", file.display()).succeeds();
        assert!(outcome.stdout.contains("from 777 B"), "{outcome}");
        let program = Job::program("operations").on(2, 2);
        program.mca("mca_base_envar_file_prefix", file.display()).succeeds();
    }

    #[test]
    fn its_file_serves_under_another_mpi() {
        let folder = TempDir::new().unwrap();
        let file = folder.path().join("site.conf");
        fs::write(&file, "osc_rsrdma_sm_rdma_bypass = 777").unwrap();
        let outcome = tune(&file).mpi(Mpi::other()).succeeds();
        assert!(outcome.stderr.contains("rsrdma exec --settings"), "{outcome}");
        assert!(fs::read_to_string(&file).unwrap().contains("\nosc_rsrdma_sm_rdma_put = "));

        let exec = Job::executable(rsrdma_binary()).without_exec().args(["exec", "--settings"]);
        let outcome =
            exec.args([file, rsrdma_binary()]).args(["info"]).mpi(Mpi::other()).succeeds();
        assert!(outcome.stdout.contains("from 777 B"), "{outcome}");
    }

    #[test]
    fn what_cannot_work_is_refused_before_anything_is_measured() {
        let folder = TempDir::new().unwrap();
        for (ranks, file, words) in [
            (1, "site.conf", "needs two ranks"),
            (2, "no/site.conf", "cannot use"),
            (2, "", "not a plain file"),
        ] {
            let outcome = tune(&folder.path().join(file)).on(1, ranks).fails();
            assert!(
                outcome.stderr.matches(words).count() == 1 && !outcome.stderr.contains("round"),
                "{outcome}"
            );
        }
        assert!(tree(folder.path()).is_empty());
    }
}
