//! A command at a real terminal, whose keys the test presses.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Command;
use std::sync::{Arc, Mutex};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use super::cluster::Spawned;
use super::{eventually, poll_every, wrapped};

pub const CTRL_C: &str = "\x03";

pub struct Terminal {
    master: File,
    /// What has been shown and not yet been waited for.
    unread: Arc<Mutex<Vec<u8>>>,
    process: Spawned,
}

/// Gives a new terminal's master side, and the command that has the other.
pub fn spawn_at_terminal(command: &Command) -> (File, Spawned) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags).unwrap();
    unlockpt(&master).unwrap();
    tcsetwinsize(&master, Winsize { ws_row: 30, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    let peer = || ioctl_tiocgptpeer(&master, flags).unwrap();
    let mut in_session = wrapped(&["setsid", "--ctty"], command);
    in_session.current_dir(command.get_current_dir().unwrap_or("/".as_ref()));
    let process = in_session.stdin(peer()).stdout(peer()).stderr(peer()).spawn().unwrap();
    (master.into(), Spawned(process))
}

impl Terminal {
    pub fn start(command: &Command) -> Self {
        let (master, process) = spawn_at_terminal(command);
        let unread = Arc::<Mutex<Vec<u8>>>::default();
        let (mut reader, shown) = (master.try_clone().unwrap(), unread.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = reader.read(&mut buffer) {
                shown.lock().unwrap().extend(&buffer[..count]);
            }
        });
        Self { master, unread, process }
    }

    pub fn press(&self, keys: &str) {
        (&self.master).write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        tcsetwinsize(
            &self.master,
            Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
        )
        .unwrap();
    }

    pub fn is_raw(&self) -> bool {
        !tcgetattr(&self.master).unwrap().local_modes.contains(LocalModes::ICANON)
    }

    /// Waits for `text`, and gives what was shown between the last wait and it.
    #[track_caller]
    pub fn until_it_shows(&self, text: &str) -> String {
        let before = poll_every(std::time::Duration::from_millis(10), || {
            let mut unread = self.unread.lock().unwrap();
            let at = unread.windows(text.len()).position(|window| window == text.as_bytes())?;
            let read: Vec<u8> = unread.drain(..at + text.len()).collect();
            Some(String::from_utf8_lossy(&read[..at]).into_owned())
        });
        let Some(before) = before else {
            panic!("{text:?} is not in:\n{}", String::from_utf8_lossy(&self.unread.lock().unwrap()))
        };
        before
    }

    /// Types a line once the far end has the terminal, and waits for `answer`.
    #[track_caller]
    pub fn ask(&self, line: &str, answer: &str) {
        eventually("the terminal is raw", || self.is_raw().then_some(()));
        self.press(&format!("{line}\r"));
        self.until_it_shows(answer);
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        eventually("the command has ended", || self.process.0.try_wait().unwrap()).code()
    }
}
