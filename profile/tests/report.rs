//! Recording and reporting without MPI: bounds, damaged and old files, and large jobs.

use std::{collections::BTreeSet, fs, path::Path};

use rsrdma_profile::{
    format::{Habit, Header, Object, Profile, Row, Totals, Windows},
    record::{Call, Operation, Outcome, Program, Recorder, Timing},
    report::Report,
};
use rsrdma_source::{Site, Stack};

const NAME: &str = "<script>alert(1)</script>";

struct Named(String, u64);

impl Program for Named {
    fn now(&self) -> u64 {
        0
    }

    fn window_name(&self) -> String {
        self.0.clone()
    }

    fn job_rank(&self, rank: usize) -> Option<u32> {
        Some(rank as u32)
    }

    fn stack(&self) -> Stack {
        Stack::from_iter([Site::at(self.1 as usize)])
    }
}

/// A rank that makes `windows` windows, and puts once to a neighbour and once to rank 0 on each.
fn record(rank: u32, ranks: u32, windows: u64, name: fn(u64) -> String) -> Profile {
    let recorder = Recorder::new(Header {
        job: "a".into(),
        rank,
        ranks,
        program: "app".into(),
        command: vec!["./app".into(), NAME.into()],
        host: format!("<n{}>", rank / 4),
        ..Header::default()
    });
    let mut now = 0;
    for number in 0..windows {
        let (mut window, program) = (
            recorder.add_window(Stack::from_iter([Site::at(number as usize)]), now),
            Named(name(number), number),
        );
        recorder.identify(&mut window, false, Box::new(Default::default), now);
        for target in [(rank as usize + 1) % ranks as usize, 0] {
            let call =
                Call { name: "MPI_Put", target: Some(target), start: now, timing: Timing::Waiting };
            let bytes = 8 << (rank % 12);
            let operation = Operation {
                protocol: "message",
                bytes,
                fetches: false,
                is_mapped: false,
                is_private: false,
                is_one_of_many: false,
            };
            recorder.enter(&window, call, &program);
            now += 50_000;
            recorder.leave(
                &window,
                call,
                || now,
                Outcome::Started { operation, target, rebuilt_datatype: None },
                &program,
            );
        }
        recorder.remove_window(&window);
    }
    recorder.profile(now, true)
}

fn save(profile: Profile, directory: &Path) -> (std::path::PathBuf, Vec<u8>) {
    let (path, mut bytes) = (directory.join(profile.file_name()), Vec::new());
    profile.write(&mut bytes).unwrap();
    fs::write(&path, &bytes).unwrap();
    (path, bytes)
}

fn json_of(directory: &Path) -> serde_json::Value {
    let mut json = Vec::new();
    Report::read(directory, None).unwrap().write_json(&mut json).unwrap();
    serde_json::from_slice(&json).unwrap()
}

#[test]
fn a_long_run_has_a_bounded_file_and_exact_sums() {
    let directory = tempfile::tempdir().unwrap();
    let (_, bytes) = save(record(0, 1, 30_000, |number| number.to_string()), directory.path());
    assert!(bytes.len() < 500_000, "{}", bytes.len());
    let json = json_of(directory.path());
    assert_eq!(
        (&json["total"]["calls"], &json["total"]["nanos"]),
        (&60_000.into(), &3_000_000_000_u64.into())
    );
}

#[test]
fn short_operations_have_exact_counts_and_a_fair_estimate_of_their_time() {
    const CALLS: u64 = 640_000;
    const STOP: u64 = 10_000_000;
    let (recorder, program) = (Recorder::new(Header::default()), Named(String::new(), 0));
    let window = recorder.add_window(Stack::default(), 0);
    let operation = Operation {
        protocol: "mapped",
        bytes: 8,
        fetches: false,
        is_mapped: true,
        is_private: false,
        is_one_of_many: false,
    };
    let (mut now, mut stop) = (0, STOP);
    for number in 0..CALLS {
        let start = now;
        // A loop in step with the sampling, and one stop of the thread in a sampled call.
        now += if number % 16 == 0 { 400 } else { 40 };
        let Some(timing) = window.short_timing() else {
            window.count_short("MPI_Put", operation, 0, &program);
            continue;
        };
        if timing == Timing::Sampled {
            now += std::mem::take(&mut stop);
        }
        let call = Call { name: "MPI_Put", target: Some(0), start, timing };
        let outcome = Outcome::Started { operation, target: 0, rebuilt_datatype: None };
        recorder.leave(&window, call, || now, outcome, &program);
    }
    let profile = recorder.profile(now, true);
    for totals in [profile.targets[0].1, profile.windows[0].rows.iter().map(|row| row.totals).sum()]
    {
        assert_eq!((totals.calls, totals.operations, totals.bytes), (CALLS, CALLS, 8 * CALLS));
        assert!(totals.nanos.abs_diff(now) < now / 10, "{} of {now}", totals.nanos);
    }
    assert_eq!(profile.spans[1].nanos, 400);
}

#[test]
fn a_missing_or_cut_file_gives_a_partial_report() {
    let directory = tempfile::tempdir().unwrap();
    let text = || {
        Report::read(directory.path(), None)
            .map_or_else(|error| error.to_string(), |report| report.to_string())
    };
    assert!(text().contains("holds no profile"));
    save(record(0, 2, 2, |_| NAME.into()), directory.path());
    assert!(text().contains("partial: there is no profile of rank 1."));
    let (path, bytes) = save(record(1, 2, 2, |_| NAME.into()), directory.path());
    assert!(!text().contains("partial"));
    for len in 0..bytes.len() - 1 {
        fs::write(&path, &bytes[..len]).unwrap();
        assert!(text().contains("partial: job-a-rank-1.jsonl is cut short"), "{len}: {}", text());
    }
    fs::write(&path, r#"{"rsrdma_profile":3}"#).unwrap();
    assert!(text().contains("has format version 3"));
}

#[test]
fn the_page_stays_small_at_1000_ranks_and_names_stay_text() {
    let directory = tempfile::tempdir().unwrap();
    (0..1000).for_each(|rank| drop(save(record(rank, 1000, 3, |_| NAME.into()), directory.path())));
    let (report, mut page, mut trace) =
        (Report::read(directory.path(), None).unwrap(), Vec::new(), Vec::new());
    report.write_html(&mut page).unwrap();
    fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join("1000-ranks.html"), &page).unwrap();
    let page = String::from_utf8(page).unwrap();
    assert!(
        page.len() < 200_000
            && page.contains("16 by 16 ranks")
            && page.contains("Rank 0 is the target of 50")
    );
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && !page.contains("<n0"));
    for words in [
        "<dd>./app '&lt;script&gt;alert(1)&lt;/script&gt;'</dd>",
        "<dd>&lt;n0&gt; (ranks 0–3), &lt;n1&gt; (ranks 4–7), ",
        "(ranks 60–63), and 234 more</dd>",
        "Colour scale",
    ] {
        assert!(page.contains(words), "{words}");
    }
    assert_eq!(page.matches("up to 8 B<").count(), 1, "one table has the sizes");
    report.write_trace(&mut trace).unwrap();
    let trace: serde_json::Value = serde_json::from_slice(&trace).unwrap();
    let is_call = |event: &&serde_json::Value| event["ph"] == "X" && event["dur"] == 50.0;
    let calls = || trace["traceEvents"].as_array().unwrap().iter().filter(is_call);
    assert_eq!(calls().count(), 6000);
    let threads: BTreeSet<_> = calls().map(|call| call["tid"].as_u64().unwrap()).collect();
    assert!(threads.len() == 1000 && threads.first() >= Some(&1000), "Perfetto would join some");
}

/// The folder has a job's files, and `report.json`, as the last release of that version wrote them.
#[test]
fn a_profile_of_version_1_opens_whole() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/version-1");
    let then = fs::read(directory.join("report.json")).unwrap();
    let mut then: serde_json::Value = serde_json::from_slice(&then).unwrap();
    // It went on to the frames that start the program.
    for site in then["sites"].as_array_mut().unwrap() {
        site["frames"].as_array_mut().unwrap().truncate(1);
    }
    let now = json_of(&directory);
    for (key, value) in then.as_object().unwrap() {
        assert_eq!(&now[key], value, "{key}");
    }
    let text = Report::read(&directory, None).unwrap().to_string();
    assert!(text.contains("\nHosts: n1\n") && !text.contains("Command"), "{text}");
}

#[test]
fn windows_of_one_function_are_told_apart_by_its_callers() {
    let mut profile = record(0, 1, 0, |_| String::new());
    let function = |name: &str| Object::Python { file: "/a/<b>.py".into(), function: name.into() };
    profile.objects = vec![function("make"), function("<module>")];
    let made = |stack: &[(u32, u64)]| Windows {
        stack: stack.into(),
        rows: vec![Row { call: "MPI_Put".into(), transfer: None, totals: Totals::default() }],
        ..Windows::default()
    };
    profile.windows =
        [[(0, 2), (1, 7)], [(0, 2), (1, 8)], [(0, 3), (1, 9)]].map(|it| made(&it)).into();
    let directory = tempfile::tempdir().unwrap();
    save(profile, directory.path());
    let json = json_of(directory.path());
    assert_eq!(
        Vec::from_iter(json["by_window"].as_array().unwrap().iter().map(|row| &row[0])),
        [
            "made in make (<b>.py:2), from <module> (<b>.py:7)",
            "made in make (<b>.py:2), from <module> (<b>.py:8)",
            "made in make (<b>.py:3)",
        ]
    );
}

#[test]
fn a_window_is_remade_only_if_one_from_the_same_place_was_freed_before() {
    let recorder = Recorder::new(Header::default());
    let make = |place| recorder.add_window(Stack::from_iter([Site::at(place)]), 0);
    let remade = || {
        let windows = recorder.profile(0, true).windows;
        windows
            .iter()
            .filter_map(|it| Some(it.habits.get(&Habit::RemadeWindow)?.calls))
            .sum::<u64>()
    };
    [1; 3].map(make).iter().for_each(|window| recorder.remove_window(window));
    make(2);
    assert_eq!(remade(), 0);
    _ = [1; 5].map(make);
    assert_eq!(remade(), 3);
}
