"""Software words whose sense the word vectors lack, since they were learned from general English text."""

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
    send post publish notify tell; write save store; move rename; copy duplicate clone fork;
    open navigate visit go; check validate verify lint; mute silence snooze; subscribe watch follow;
    switch checkout; describe inspect details info metadata; download export; upload import; book reserve;
    schedule calendar appointment meeting event; directory folder; issue ticket bug; task todo;
    presentation slides deck powerpoint; document article page wiki; message chat; label tag;
    comment note annotation; row record; column field; cluster kubernetes; repository project codebase;
    incident outage; metrics statistics usage; history log changelog; status state;
    permission access restriction; route directions; price cost quote; stock equity ticker;
    transcript subtitles captions
"""

# CJK text is read two characters at a time, so a longer word is listed by a pair that only it has.
_CJK_WORDS = """
    get 获取 獲取 取得; query 查询 查詢 조회; search 搜索 搜尋 检索 検索 검색; find 查找 찾기;
    list 列出 列表 一覧 목록; create 创建 建立 新建 作成 생성; generate 生成; add 添加 新增 追加 추가;
    delete 删除 刪除 削除 삭제; update 更新; edit 编辑 修改 編集 수정 편집; read 读取 讀取 읽기;
    write 写入 寫入 쓰기; save 保存 저장; send 发送 發送 送信 전송; open 打开 열기; close 关闭 닫기;
    run 运行 执行 実行 실행; stop 停止 중지; cancel 取消 취소; move 移动 移動 이동; copy 复制 복사;
    download 下载 下載; upload 上传 上傳; export 导出; import 导入; convert 转换 変換 변환;
    translate 翻译 翻譯 翻訳 번역; analyze 分析 분석; calculate 计算 計算 계산; check 检查 確認 확인;
    compare 比较 比較 비교; merge 合并 병합; publish 发布; deploy 部署 배포; install 安装 설치;
    login 登录 登入; click 点击 클릭; play 播放 再生 재생; recommend 推荐 推薦 추천; book 预订 予約 예약;
    summary 总结 摘要 要約 요약; details 详情 详细 詳細 상세; information 信息 資訊 情報 정보;
    file 文件 檔案 ァイ 파일; directory 目录 폴더; path 路径 경로; document 文档 文書 문서;
    table 表格; chart 图表 차트; image 图片 图像 圖片 画像 사진; screenshot 截图 截屏 截圖;
    video 视频 影片 動画 영상; audio 音频 语音 音声 음성; music 音乐 歌曲 音楽 음악; movie 电影 映画 영화;
    text 文本; content 内容 내용; title 标题 제목; article 文章 記事 기사; note 笔记 메모;
    page 页面 网页; website 网站; link 链接 링크; browser 浏览; data 数据 資料; code 代码 코드;
    repository 仓库; branch 分支; commit 提交 커밋; project 项目; task 任务 작업; issue 工单 이슈;
    comment 评论 댓글; tag 标签 태그; category 分类 类别; version 版本 버전; log 日志; error 错误 오류;
    status 状态 状態 상태; settings 设置 配置 設定 설정; command 命令 명령; test 测试; history 历史 履歴;
    user 用户 用戶; account 账户 账号 계정; password 密码; permission 权限 権限 권한; group 群组 그룹;
    message 消息 訊息; email 邮件 郵件 메일; chat 聊天 채팅; channel 频道 채널; notification 通知 알림;
    calendar 日历 日程 予定 일정; meeting 会议 会議 회의; date 日期 日付 날짜; time 时间 時間 시간;
    today 今天 今日 오늘; current 当前 現在 현재; latest 最新 최신; news 新闻 新聞 资讯 뉴스;
    trending 热门 热点 热搜 人気 인기; ranking 排行 排名 榜单 순위; weather 天气 天氣 天気 날씨;
    forecast 预报 予報 예보; map 地图 地図 지도; location 位置 地点 場所 위치; address 地址 住所 주소;
    city 城市 都市 도시; route 路线 経路; distance 距离 距離 거리; nearby 附近 周边 주변;
    train 火车 列车 電車 기차; station 车站; ticket 车票 机票; flight 航班 항공; hotel 酒店 호텔;
    restaurant 餐厅 식당; recipe 菜谱 食谱; product 商品 产品 상품; order 订单 注文 주문;
    price 价格 価格 가격; payment 支付 付款 決済 결제; stock 股票 株価 주식; finance 金融 财经 금융;
    game 游戏 게임; paper 论文 論文 논문; report 报告 报表 報告; statistics 统计 統計 통계
"""

_LONG_FORMS = {
    short.strip(): long.split() for short, long in (entry.split(":") for entry in _ABBREVIATIONS.split(";"))
}
SYNONYM_GROUPS = [group.split() for group in _SYNONYMS.split(";")]
ENGLISH = {pair: english for english, *pairs in map(str.split, _CJK_WORDS.split(";")) for pair in pairs}


def long_form(word: str) -> list[str]:
    """The words that an abbreviation or a shell command stands for, if it is one."""
    return _LONG_FORMS.get(word) or _LONG_FORMS.get(word.removesuffix("s"), [])
