//! The dashboard: in a real browser, and by plain HTTP.

mod browser;
mod guards;

use crate::support::cluster::Cluster;

/// HTML that a page must escape and show as text.
const MARKUP: &str = "<img src=x onerror=alert(1)><script>alert(2)</script>";

fn login_link(cluster: &Cluster, token: &str) -> String {
    cluster.run_as(token, "dashboard", &[]).ok().stdout.trim().to_owned()
}
