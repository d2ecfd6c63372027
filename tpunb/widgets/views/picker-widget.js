import { dataWidget } from "./bridge.js";
import { createPicker } from "./picker.js";

export default dataWidget((model, act) => createPicker(model.get("catalog"), { act }));
