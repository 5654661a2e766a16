//! A key press and a copy through Berth, beside the same over a direct connection.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_runtime::http::Trust;
use berth_runtime::tls::{self, PinnedCa};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConnection, ServerConnection, StreamOwned};

use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::terminal::spawn_at_terminal;
use crate::support::{eventually, run};
use crate::{Measurement, median};

const KEY_PRESSES: usize = 301;
const TYPING_PAUSE: Duration = Duration::from_millis(10);
const FILE_MIB: usize = 1024;
const COPIES: usize = 5;
const CHUNK_BYTES: usize = 256 << 10;

fn connected_pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (far, _) = listener.accept().unwrap();
    near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
    (near, far)
}

fn echo_milliseconds(mut connection: impl Read + Write) -> f64 {
    let press = |_| {
        std::thread::sleep(TYPING_PAUSE);
        let started = Instant::now();
        connection.write_all(b"k").and_then(|()| connection.read_exact(&mut [0])).unwrap();
        started.elapsed().as_secs_f64() * 1000.0
    };
    median((0..KEY_PRESSES).map(press).collect())
}

fn key_press(exec: &mut Command) -> Measurement {
    let (near, far) = connected_pair();
    std::thread::spawn(move || std::io::copy(&mut &far, &mut &far));
    let direct = echo_milliseconds(near);
    let (mut terminal, _process) = spawn_at_terminal(exec.args([
        "-it",
        "--",
        "sh",
        "-c",
        "stty raw -echo; printf R; exec cat",
    ]));
    terminal.read_exact(&mut [0]).unwrap();
    let berth = echo_milliseconds(terminal);
    Measurement {
        what: "A key press in `berth exec -it` over TLS, against an echo over TCP",
        measured: format!("{berth:.2} ms against {direct:.2} ms"),
        target: "5 ms more",
        is_met: berth - direct <= 5.0,
    }
}

fn pump(mut reader: impl Read, mut writer: impl Write) {
    let mut buffer = vec![0; CHUNK_BYTES];
    let mut left = FILE_MIB << 20;
    while left > 0 {
        let count = reader.read(&mut buffer).unwrap();
        assert!(count > 0);
        writer.write_all(&buffer[..count]).unwrap();
        left -= count;
    }
    writer.flush().unwrap();
}

fn copy_directly(from: &Path, to: &Path, is_encrypted: bool) {
    let (mut near, mut far) = connected_pair();
    let (source, copy) = (File::open(from).unwrap(), File::create(to).unwrap());
    std::thread::scope(|scope| {
        if !is_encrypted {
            scope.spawn(|| pump(&mut far, copy));
            return pump(source, &mut near);
        }
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let private = rustls::pki_types::PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
        let key =
            CertifiedKey::from_der(vec![made.cert.der().clone()], private.into(), &tls::provider())
                .unwrap();
        let server =
            ServerConnection::new(tls::server_with(Arc::new(SingleCertAndKey::from(key))).unwrap())
                .unwrap();
        let trust = Trust { ca: Some(PinnedCa(made.cert.der().clone())), ..Trust::default() };
        let client = ClientConnection::new(
            tls::client_config(&trust).unwrap(),
            "localhost".try_into().unwrap(),
        )
        .unwrap();
        scope.spawn(|| pump(StreamOwned::new(server, &far), copy));
        pump(source, StreamOwned::new(client, &near));
    });
}

/// The slower of the two directions counts.
fn copying(
    what: &'static str,
    cp: impl Fn() -> Command,
    dir: &SharedDir,
    is_encrypted: bool,
) -> Measurement {
    let (source, copy) = (dir.path("source"), dir.path("copy"));
    let remote = |path: &Path| format!("pod:{}", path.display());
    let speed = |action: &dyn Fn()| {
        let started = Instant::now();
        action();
        let seconds = started.elapsed().as_secs_f64();
        assert_eq!(copy.metadata().unwrap().len(), source.metadata().unwrap().len());
        std::fs::remove_file(&copy).unwrap();
        FILE_MIB as f64 / seconds
    };
    let round = |_| {
        [
            speed(&|| copy_directly(&source, &copy, is_encrypted)),
            speed(&|| drop(run(cp().arg(&source).arg(remote(&copy)), "").ok())),
            speed(&|| drop(run(cp().arg(remote(&source)).arg(&copy), "").ok())),
        ]
    };
    let rounds = Vec::from_iter((0..COPIES).map(round));
    let [direct, up, down] =
        [0, 1, 2].map(|column| median(rounds.iter().map(|round| round[column]).collect()));
    let ratio = up.min(down) / direct;
    Measurement {
        what,
        measured: format!("{up:.0} MiB/s in and {down:.0} out, against {direct:.0}, {ratio:.2}x"),
        target: "0.5x",
        is_met: ratio >= 0.5,
    }
}

pub fn measure() -> Vec<Measurement> {
    let dir = SharedDir::new();
    let block: Vec<u8> = std::iter::repeat_with(rand::random).take(1 << 20).collect();
    std::fs::write(dir.path("source"), block.repeat(FILE_MIB)).unwrap();
    let mut measurements = Vec::new();
    for is_encrypted in [false, true] {
        let cluster = Cluster::start();
        let login = cluster.run("address").ok().stdout;
        let words = Vec::from_iter(login.split_whitespace());
        let variables = if is_encrypted {
            vec![("BERTH_SERVER", words[2]), ("BERTH_CA", words[4])]
        } else {
            Vec::new()
        };
        let berth = |arguments: &str| {
            let mut command = cluster.command(arguments);
            command.envs(variables.clone());
            command
        };
        let mut agent = Agent::new(&cluster, "n1", "");
        agent.command().envs(variables.clone());
        agent.start();
        cluster.run_script("--detach --name pod", "exec sleep 3600").ok();
        eventually("it can be entered", || {
            (cluster.run("exec pod -- true").code == Some(0)).then_some(())
        });
        if is_encrypted {
            measurements.push(copying(
                "`berth cp` of 1 GiB over TLS, against one TLS connection",
                || berth("cp"),
                &dir,
                true,
            ));
            measurements.push(key_press(&mut berth("exec pod")));
        } else {
            measurements.push(copying(
                "`berth cp` of 1 GiB over plain HTTP, against one TCP connection",
                || berth("cp"),
                &dir,
                false,
            ));
        }
    }
    measurements
}
