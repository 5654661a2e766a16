//! The terminal that this command runs in.

use std::io::{IsTerminal, stdin, stdout};
use std::sync::Mutex;

use berth_api::streams::{Terminal, WindowSize};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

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
