//! The dashboard: in a real browser, and by plain HTTP.

mod browser;
mod guards;

use crate::support::cluster::Cluster;

/// What a page must show as it is.
const MARKUP: &str = "<img src=x onerror=alert(1)><script>alert(2)</script>";

fn sign_in_link(cluster: &Cluster, token: &str) -> String {
    cluster.run_as(token, "dashboard", &[]).ok().stdout.trim().to_owned()
}
