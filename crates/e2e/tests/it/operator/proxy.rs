//! A real API server behind a stand-in for an HTTP proxy.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, channel};

use crate::support::kube::Kube;
use crate::support::{berth, run};

/// Joins every client to `server`. Returns the proxy's URL, and each client's request line.
fn start_proxy(server: String) -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (sender, requests) = channel();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            sender.send(head[0].clone()).unwrap();
            let upstream = TcpStream::connect(&server).unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            let there = (client.try_clone().unwrap(), upstream.try_clone().unwrap());
            for (mut from, mut to) in [there, (upstream, client)] {
                std::thread::spawn(move || {
                    let _ = std::io::copy(&mut from, &mut to);
                    let _ = to.shutdown(Shutdown::Write);
                });
            }
        }
    });
    (url, requests)
}

#[test]
fn a_kubeconfig_is_used_through_https_proxy_unless_no_proxy_names_its_server() {
    let Some(kube) = Kube::start("") else { return };
    let server = kube.variable("KUBE_LAB_API").replace("https://", "");
    // Loopback is never proxied. This address leads to the same port, and is not spared.
    let named = server.replace("127.0.0.1", "0.0.0.0");
    let text = std::fs::read_to_string(kube.variable("KUBECONFIG")).unwrap().replace(
        &format!("https://{server}\""),
        &format!("https://{named}\", tls-server-name: kubernetes.default.svc"),
    );
    std::fs::write(kube.path("proxied"), text).unwrap();
    let (proxy, requests) = start_proxy(server);

    for (no_proxy, is_proxied) in [("other.invalid", true), ("other.invalid,0.0.0.0", false)] {
        let mut diff = berth();
        diff.args(["operator", "diff", "absent"]).env("KUBECONFIG", kube.path("proxied"));
        diff.env("HTTPS_PROXY", &proxy).env("NO_PROXY", no_proxy).env_remove("no_proxy");
        run(&mut diff, "").refused(&["there is no GPUManager"]);
        let expected = is_proxied.then(|| format!("CONNECT {named} HTTP/1.1"));
        assert_eq!(requests.try_iter().last(), expected);
    }
}
