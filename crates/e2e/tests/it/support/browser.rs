//! A real Chromium, driven through chromedriver.

use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::cluster::Spawned;
use super::{eventually, http, tools};

const ARGUMENTS: [&str; 7] = [
    "--headless=new",
    "--no-sandbox",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1200,700",
];

/// WebDriver's codes for keys.
pub const ENTER: &str = "\u{e007}";
const TAB: &str = "\u{e004}";

pub struct Browser {
    session: String,
    _driver: Spawned,
}

impl Browser {
    pub fn start() -> Option<Self> {
        let chromium = tools::find("chromium")?;
        let port = tools::free_port();
        let mut driver = Command::new(tools::find("chromedriver")?);
        let driver =
            Spawned(driver.arg(format!("--port={port}")).stdout(Stdio::null()).spawn().unwrap());
        let base = format!("http://127.0.0.1:{port}");
        eventually("chromedriver listens", || http::get(&format!("{base}/status")));
        let wanted = json!({"capabilities": {"alwaysMatch": {
            "goog:chromeOptions": {"binary": chromium, "args": ARGUMENTS},
            "goog:loggingPrefs": {"browser": "WARNING"},
            "timeouts": {"implicit": 30_000},
        }}});
        let mut browser = Self { session: format!("{base}/session"), _driver: driver };
        let id = browser.call("", wanted)["sessionId"].take();
        browser.session += &format!("/{}", id.as_str().unwrap());
        Some(browser)
    }

    #[track_caller]
    fn call(&self, path: &str, body: Value) -> Value {
        let reply =
            http::try_request("POST", &format!("{}{path}", self.session), &[], &body.to_string())
                .unwrap();
        assert_eq!(reply.status, 200, "{path} {body}: {}", reply.body);
        reply.json()["value"].take()
    }

    pub fn open(&self, url: &str) {
        self.call("/url", json!({"url": url}));
    }

    #[track_caller]
    fn element(&self, xpath: &str) -> String {
        let found = self.call("/element", json!({"using": "xpath", "value": xpath}));
        format!(
            "/element/{}",
            found.as_object().unwrap().values().next().unwrap().as_str().unwrap()
        )
    }

    /// Clicks the link or button that reads `text`, and waits for the next page.
    #[track_caller]
    pub fn click(&self, text: &str) {
        let has_text = format!("normalize-space()='{text}'");
        let xpath = format!("//button[{has_text}] | //a[{has_text}][not(@aria-current)]");
        let element = self.element(&xpath);
        self.leave_page(|| drop(self.call(&(element + "/click"), json!({}))));
    }

    /// The driver may answer before a form's navigation has begun. That navigation would then
    /// replace whatever page the test opens next.
    #[track_caller]
    fn leave_page(&self, action: impl FnOnce()) {
        self.evaluate("window.isOld = true");
        action();
        let is_new = "!window.isOld && document.readyState === 'complete'";
        eventually("the next page has come", || (self.evaluate(is_new) == true).then_some(()));
    }

    #[track_caller]
    pub fn fill(&self, field: &str, text: &str) {
        let xpath = format!("//*[@name='{field}'][not(@type='hidden')]");
        self.call(&(self.element(&xpath) + "/value"), json!({"text": text}));
    }

    /// Presses each of `keys` in turn, wherever the focus is.
    pub fn press(&self, keys: &str) {
        let stroke =
            |key: char| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}));
        let actions: Vec<Value> = keys.chars().flat_map(stroke).collect();
        self.call(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": actions}]}),
        );
    }

    /// Presses Tab until the focus is visibly on an element whose text or label begins with `text`.
    #[track_caller]
    pub fn tab_to(&self, text: &str) {
        let is_there = format!(
            "(node => node !== document.body && (node.labels?.[0] ?? node).innerText.startsWith('{text}')
                     && getComputedStyle(node).outlineStyle !== 'none')(document.activeElement)"
        );
        eventually(&format!("the focus is on {text}"), || {
            self.press(TAB);
            (self.evaluate(&is_there) == true).then_some(())
        });
    }

    /// Follows a link or presses a button by keyboard, and waits for the next page.
    #[track_caller]
    pub fn press_on(&self, text: &str) {
        self.tab_to(text);
        self.leave_page(|| self.press(ENTER));
    }

    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// Waits until the page's text has each of `words`.
    #[track_caller]
    pub fn until_it_reads(&self, words: &[&str]) {
        let mut last = String::new();
        eventually(&format!("the page reads {words:?}"), || {
            let text = self.evaluate("document.body?.innerText ?? ''").as_str().unwrap().to_owned();
            if text != last {
                println!("--- the page reads\n{text}");
                last = text;
            }
            words.iter().all(|word| last.contains(word)).then_some(())
        });
    }

    /// The console's errors and warnings, since the last call.
    pub fn console_warnings(&self) -> Vec<Value> {
        serde_json::from_value(self.call("/se/log", json!({"type": "browser"}))).unwrap()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = http::try_request("DELETE", &self.session, &[], "");
    }
}
