import { dataWidget } from "./bridge.js";
import { createConnector } from "./connector.js";

export default dataWidget((model, act) => createConnector({ act }));
