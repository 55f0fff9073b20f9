//! Facts about this machine.

use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};

use crate::setup::output;

fn field(file: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim().into())
}

/// Expands one of the kernel's lists, such as `0-2,8`.
fn cpus(list: &str) -> Vec<usize> {
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

/// The first two CPUs that this process may use and that are not threads of one core, if it has such.
pub fn two_cores() -> Result<[usize; 2]> {
    let allowed = cpus(&field("/proc/self/status", "Cpus_allowed_list").unwrap_or_default());
    let (&first, others) =
        allowed.split_first().context("cannot tell which CPUs this process may use")?;
    let siblings = format!("/sys/devices/system/cpu/cpu{first}/topology/thread_siblings_list");
    let siblings = cpus(&fs::read_to_string(siblings).unwrap_or_default());
    let second = others.iter().find(|cpu| !siblings.contains(cpu)).or(others.first());
    Ok([first, *second.context("timing needs two CPUs")?])
}

/// Whether some other process keeps a CPU busy just now.
pub fn is_busy() -> bool {
    let others_run = |_| {
        thread::sleep(Duration::from_millis(2));
        // The fourth field counts the runnable tasks, ours among them, and all tasks: "1/159".
        let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
        load.split(' ').nth(3).is_some_and(|tasks| !tasks.starts_with("1/"))
    };
    (0..10).all(others_run)
}

/// What a reader needs to place the figures, as names and values.
pub fn describe() -> Result<Vec<(String, String)>> {
    let cpu = |name| field("/proc/cpuinfo", name).unwrap_or("unknown".into());
    let virtualised = if cpu("flags").contains("hypervisor") { ", virtual machine" } else { "" };
    let count = thread::available_parallelism()?;
    let processor =
        format!("{} (family {}), {count} CPUs{virtualised}", cpu("model name"), cpu("cpu family"));
    Ok(vec![
        ("Date".into(), output(Command::new("date").arg("--iso-8601"))?),
        ("Processor".into(), processor),
        ("System".into(), output(Command::new("uname").arg("-srm"))?),
    ])
}

#[cfg(test)]
mod tests {
    #[test]
    fn lists_of_cpus_expand() {
        assert_eq!(super::cpus("0-2,8\n"), [0, 1, 2, 8]);
    }
}
