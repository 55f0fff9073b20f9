//! This rank's profile, and the thread that keeps its file up to date, so that a killed job leaves one.

use std::{
    env,
    fs::{self, File},
    io::{self, BufWriter},
    path::PathBuf,
    sync::{Mutex, OnceLock, mpsc},
    thread::JoinHandle,
    time::{Duration, SystemTime},
};

use rsrdma_abi::launcher;
use rsrdma_profile::{format::Header, record::Recorder};

use crate::{log, mutex::lock, parameters::settings, progress_thread};

const SAVE_INTERVAL: Duration = Duration::from_secs(2);

pub struct Profile {
    pub recorder: Recorder,
    /// It reads the CPU's counter, which takes a third of the time of the system's clock.
    clock: quanta::Clock,
    started: u64,
    directory: PathBuf,
}

static PROFILE: OnceLock<Profile> = OnceLock::new();

/// Dropping the sender ends the thread.
static WRITER: Mutex<Option<(mpsc::Sender<()>, JoinHandle<()>)>> = Mutex::new(None);

#[inline]
pub fn active() -> Option<&'static Profile> {
    PROFILE.get()
}

/// Starts to record, if the user has asked for that. A failure costs only the profile.
pub fn start() {
    let Some(directory) = &settings().profile else { return };
    let clock = quanta::Clock::new();
    let profile = PROFILE.get_or_init(|| Profile {
        clock: clock.clone(),
        recorder: Recorder::new(header()),
        started: clock.raw(),
        // The program may change its directory.
        directory: std::path::absolute(directory).unwrap_or_else(|_| directory.clone()),
    });
    let (stop, stopped) = mpsc::channel();
    let write = move || {
        let (mut has_complained, mut is_final) = (false, false);
        loop {
            if let Err(cause) = profile.save(is_final)
                && !std::mem::replace(&mut has_complained, true)
            {
                log::say(format_args!(
                    "cannot write the profile to {}: {cause}",
                    profile.directory.display()
                ));
            }
            if is_final {
                return;
            }
            is_final =
                stopped.recv_timeout(SAVE_INTERVAL) == Err(mpsc::RecvTimeoutError::Disconnected);
        }
    };
    match progress_thread::spawn(Box::new(write)) {
        Ok(thread) => *lock(&WRITER) = Some((stop, thread)),
        Err(cause) => {
            log::say(format_args!("cannot start the thread that writes the profile: {cause}"))
        }
    }
}

/// Writes the file for the last time.
pub fn finish() {
    if let Some((stop, thread)) = lock(&WRITER).take() {
        drop(stop);
        _ = thread.join();
    }
}

/// MPI cannot be asked yet, so this is what the launcher says.
fn header() -> Header {
    let rank = *log::RANK;
    Header {
        job: launcher::job().unwrap_or_else(|| std::process::id().to_string()),
        rank,
        ranks: launcher::ranks().unwrap_or(0).max(rank + 1),
        host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into(),
        program: env::current_exe()
            .unwrap_or_default()
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into(),
        command: command(),
        started: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
        ..Header::default()
    }
}

/// The start of the command line, which can have megabytes.
fn command() -> Vec<String> {
    const MOST_BYTES: usize = 2048;
    let mut line = fs::read("/proc/self/cmdline").unwrap_or_default();
    if line.len() > MOST_BYTES {
        line.truncate(MOST_BYTES);
        line.extend("…".bytes());
    }
    String::from_utf8_lossy(&line).split_terminator('\0').map(String::from).collect()
}

impl Profile {
    /// Nanoseconds since the start.
    #[inline]
    pub fn now(&self) -> u64 {
        self.clock.delta_as_nanos(self.started, self.clock.raw())
    }

    /// A reader sees the old file or the new one, and never a part.
    fn save(&self, is_final: bool) -> io::Result<()> {
        let profile = self.recorder.profile(self.now(), is_final);
        let path = self.directory.join(profile.file_name());
        let draft = path.with_extension("draft");
        fs::create_dir_all(&self.directory)?;
        profile.write(BufWriter::new(File::create(&draft)?))?;
        fs::rename(draft, path)
    }
}
