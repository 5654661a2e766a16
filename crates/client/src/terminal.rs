//! The terminals at the ends of a stream: the one that a client runs in, and those made for commands.

use std::io::{self, IsTerminal, stdin, stdout};
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Mutex;

use berth_api::streams::{Terminal, WindowSize};
use rustix::pty::OpenptFlags;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::io::unix::AsyncFd;

/// The settings from before raw mode. Any thread that ends the process must be able to restore them.
static SAVED: Mutex<Option<Termios>> = Mutex::new(None);

pub fn size() -> WindowSize {
    match tcgetwinsize(stdin()).or_else(|_| tcgetwinsize(stdout())) {
        Ok(size) if size.ws_row > 0 => WindowSize { rows: size.ws_row, columns: size.ws_col },
        _ => WindowSize { rows: 24, columns: 80 },
    }
}

pub fn describe() -> Terminal {
    Terminal { name: std::env::var("TERM").unwrap_or_else(|_| "xterm".to_owned()), size: size() }
}

/// While it lasts, every key goes to the reader as it is pressed, Ctrl-C too.
pub struct RawMode;

impl RawMode {
    /// `None` if standard input is no terminal.
    pub fn enter() -> std::io::Result<Option<Self>> {
        if !stdin().is_terminal() {
            return Ok(None);
        }
        let mut settings = tcgetattr(stdin())?;
        *SAVED.lock().expect("no holder panics") = Some(settings.clone());
        settings.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &settings)?;
        Ok(Some(Self))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        restore();
    }
}

pub fn restore() {
    if let Some(settings) = SAVED.lock().expect("no holder panics").take() {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &settings);
    }
}

/// A new terminal's master side, and the side that a command gets.
pub fn open_terminal(size: WindowSize) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    set_size(&master, size);
    let peer = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    Ok((master, peer))
}

pub fn set_size(master: impl AsFd, WindowSize { rows, columns }: WindowSize) {
    let size =
        rustix::termios::Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    let _ = rustix::termios::tcsetwinsize(master, size);
}

#[allow(
    deprecated,
    reason = "the successor is unsafe, for a condition that an OwnedFd always meets"
)]
pub fn nonblocking(file: impl Into<OwnedFd>) -> io::Result<Rc<AsyncFd<OwnedFd>>> {
    let file = file.into();
    rustix::io::ioctl_fionbio(&file, true)?;
    AsyncFd::new(file).map(Rc::new)
}
