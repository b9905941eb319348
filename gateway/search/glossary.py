"""Software words whose sense the model lacks, since it learned from general text."""

from gateway.search.text import stem

_ABBREVIATIONS = """
    2fa: two factor authentication; a11y: accessibility; acl: access permissions; addr: address;
    arg: argument; attr: attribute; auth: authentication; avg: average; bg: background; btc: bitcoin;
    btn: button; cal: calendar; calc: calculate; cert: certificate; cfg: configuration;
    ci: build pipeline checks; cli: command line; cmd: command; col: column; config: configuration;
    cred: credentials; crm: customer contacts; crypto: cryptocurrency; ctx: context; db: database;
    del: delete; dep: dependency; dir: directory; dm: direct message; doc: document; docx: word document;
    env: environment; err: error; eth: ethereum; eval: evaluate; exec: execute; fn: function;
    fs: file system; fx: currency exchange; gcal: google calendar; gcp: google cloud; gdrive: google drive;
    gh: github; i18n: translation; img: image; info: information; init: initialize; jpeg: image;
    jpg: image; js: javascript; k8s: kubernetes; kb: knowledge base; kube: kubernetes; kv: key value;
    lang: language; lib: library; md: markdown; mem: memory; mp3: audio; mp4: video; mr: merge request;
    msg: message; nav: navigate; ns: namespace; ocr: image text recognition; org: organization;
    param: parameter; perf: performance; pg: postgres; pic: picture; pkg: package; png: image;
    ppt: powerpoint presentation; pptx: powerpoint presentation; pr: pull request; proc: process;
    py: python; repo: repository; req: request; sms: text message; spec: specification; stat: statistics;
    stt: speech transcription; svc: service; sync: synchronize; ts: typescript; tts: text speech;
    tx: transaction; txt: text; tz: timezone; ui: user interface; var: variable; vm: virtual machine;
    vuln: vulnerability; xls: excel spreadsheet; xlsx: excel spreadsheet; yt: youtube; cat: read file;
    chmod: file permissions; cp: copy file; curl: fetch url; du: directory size; grep: search text;
    ls: list directory; mkdir: create directory; mv: move file; ps: list processes; pwd: current directory;
    rm: delete file; rmdir: delete directory; sed: replace text; wget: download url; whoami: current user
"""

_SYNONYMS = """
    create add new make; add append insert attach; delete remove erase drop forget discard;
    clear reset wipe; update edit modify change patch set; get fetch retrieve read show view;
    list show enumerate browse; search find lookup query locate; run execute launch start invoke;
    stop kill terminate cancel abort; send post publish notify tell; write save store; move rename;
    copy duplicate clone fork; open navigate visit go; compare diff difference;
    undo revert rollback restore; convert transform; check validate verify lint; click press tap;
    type enter fill input; choose select pick; sort order; mute silence snooze; subscribe watch follow;
    reply respond answer; approve review; switch checkout; remember memory recall memorize;
    summary summarize overview; describe inspect details info metadata; download export; upload import;
    login signin authenticate; buy purchase shop; book reserve;
    schedule calendar appointment meeting event; directory folder; issue ticket bug; task todo;
    image picture photo screenshot; chart graph plot diagram; page webpage website site; url link;
    browser web; spreadsheet workbook excel sheet worksheet; presentation slides deck powerpoint;
    document article page wiki; email mail inbox; message chat; user person people member; label tag;
    comment note annotation; database sql; row record; column field; command shell terminal bash;
    process program; container pod; cluster kubernetes; repository project codebase;
    config configuration settings; error failure exception crash; incident outage;
    alert alarm notification; metrics statistics usage; history log changelog; version revision release;
    status state; permission access restriction; dialog popup modal; time date clock;
    location place address; route directions; price cost quote; weather forecast; stock equity ticker;
    transcript subtitles captions; performance slow speed latency
"""

_LONG_FORMS = {
    short.strip(): long.split() for short, long in (entry.split(":") for entry in _ABBREVIATIONS.split(";"))
}
_GROUPS = [{stem(word) for word in group.split()} for group in _SYNONYMS.split(";")]
_ALTERNATIVES = {
    member: sorted({other for group in _GROUPS if member in group for other in group} - {member})
    for member in set().union(*_GROUPS)
}


def long_form(word: str) -> list[str]:
    """The words that an abbreviation or a shell command stands for, if it is one."""
    return _LONG_FORMS.get(word) or _LONG_FORMS.get(word.removesuffix("s"), [])


def synonyms(word_stem: str) -> list[str]:
    """As stems."""
    return _ALTERNATIVES.get(word_stem, [])
